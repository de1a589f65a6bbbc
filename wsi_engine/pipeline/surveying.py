"""One look over a slide: its scale, its tissue, and one stain fit."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

import cv2
import numpy as np

from wsi_engine.arrays import Mask, Pixels, Rgb
from wsi_engine.errors import SlideError
from wsi_engine.grid import Box, Frame, Grid
from wsi_engine.model import Card
from wsi_engine.resample import resize
from wsi_engine.slide.base import NOT_BRIGHTFIELD, Level, Reader, SlideInfo, cheapest_level
from wsi_engine.slide.mosaic import WHITE, Losses, Mosaic, filled, tiles_of
from wsi_engine.slide.scale import check_scale, find_scale
from wsi_engine.stain import StainFit, fit_stain, looks_like_he
from wsi_engine.survey import Facts, Survey, is_stained
from wsi_engine.tissue import MASK_MPP, Tissue, brightfield_problem, find_tissue

_MAX_MASK_PX = 25_000_000
_PICTURE_PX = (1000, 2400)
"""The longer side of the picture for people: at least the first where the slide has as many, at most the second."""
_TILES_A_TASK = 48
_CUT_UM = 400
_MUCH_INK = 0.05
_SAMPLE_PX = 64
_SAMPLES = 64
_MAX_SAMPLED_PIXELS = 70_000
_T = TypeVar("_T")
_R = TypeVar("_R")


class Map(Protocol):
    """The built-in `map`, or one that runs on threads."""

    def __call__(self, function: Callable[[_T], _R], items: Iterable[_T], /) -> Iterable[_R]: ...


def survey_slide(reader: Reader, card: Card, mpp: float | None = None, each: Map = map) -> Survey:
    """Survey a slide for a model of this card's scale, tile size and stain. `mpp` overrides the file's scale."""
    info = reader.info
    scale = find_scale(info, mpp)
    check_scale(info, scale, card.mpp)
    frame = Frame.at_scale(info.bounds, scale.mpp, card.mpp, (card.tile_width_px, card.tile_height_px))

    size_um = np.array([info.bounds.width, info.bounds.height]) * scale.mpp
    mask_mpp = max(MASK_MPP, math.sqrt(size_um.prod() / _MAX_MASK_PX))
    picture_mpp = max(min(*scale.mpp), float(np.clip(mask_mpp, *(size_um.max() / side for side in _PICTURE_PX[::-1]))))
    mask_px, picture_px, overview_px = (
        tuple(max(1, round(side / at)) for side in size_um)
        for at in (mask_mpp, picture_mpp, min(mask_mpp, picture_mpp))
    )
    overview, scanned, overview_losses = _read_overview(reader, *overview_px, each=each)
    picture, overview, scanned = (
        resize(overview, *picture_px),
        resize(overview, *mask_px),
        _resize_mask(scanned, *mask_px),
    )
    if problem := brightfield_problem(overview, scanned):
        raise SlideError(f"{info.path}: is not brightfield colour: {problem}. {NOT_BRIGHTFIELD}")
    tissue = find_tissue(overview, mask_mpp, scanned)

    sample, sample_losses = sample_tissue(reader, frame, tissue.mask, tissue.glass_rgb, each)
    damage, doubts = _misgivings(info, overview, scanned, tissue, mask_mpp)
    facts = Facts(
        frame=frame,
        scale_source=scale.source,
        plain=info.plain,
        glass_rgb=tissue.glass_rgb,
        stain_fit=fit_stain(sample, card.stain, tissue.glass_rgb) if len(sample) else StainFit(),
        looks_like_he=looks_like_he(sample, tissue.glass_rgb) if len(sample) else None,
        losses=Losses.union([Losses(frozenset(damage)), overview_losses, sample_losses]),
        doubts=doubts,
    )
    return Survey(facts, picture, tissue.mask, tissue.ink, tissue.inked_tissue)


def _misgivings(
    info: SlideInfo, overview: Pixels, scanned: Mask, tissue: Tissue, mpp: float
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The signs of damage and the doubts: the reader's, and those that the overview adds."""
    damage, doubts, present = info.damage, info.doubts, info.levels[0].present
    if not tissue.mask.any() and tissue.ink.mean() > _MUCH_INK:
        doubts += ("All that is not glass was taken for ink; check the overlay.",)
    if not scanned.all():
        rim = cv2.dilate((~scanned).view(np.uint8), np.ones((3, 3), np.uint8)).view(bool) & scanned & tissue.mask
        if np.count_nonzero(is_stained(overview[rim], tissue.glass_rgb)) * mpp > _CUT_UM:
            if present is not None and present.flat[: present.sum()].all():
                damage += ("its tiles stop in the middle of tissue, as if its writer had not finished",)
            else:
                doubts += ("Tissue runs into an area that was not scanned, or not saved.",)
    return damage, doubts


def _read_overview(reader: Reader, width_px: int, height_px: int, *, each: Map) -> tuple[Pixels, Mask, Losses]:
    levels, bounds = reader.info.levels, reader.info.bounds

    def read(level: Level) -> tuple[Pixels, Mask, Losses]:
        overview, scanned = filled(width_px, height_px, WHITE), np.zeros((height_px, width_px), bool)

        def paint(tiles: Sequence[tuple[int, int]]) -> Losses:
            mosaic = Mosaic(reader)
            mosaic.paint(level, tiles, bounds, overview, scanned)
            return mosaic.losses

        tiles = tiles_of(level, bounds)
        return overview, scanned, Losses.union(each(paint, _batches(tiles, min(_TILES_A_TASK, len(tiles) // 4 + 1))))

    level = cheapest_level(levels, bounds.width / width_px, bounds.height / height_px)
    overview, scanned, losses = read(level)
    coarser = next((other for other in levels if other.stored > level.stored), None)
    if coarser and level.stored == 0 and not scanned.all():
        # Where level 0 has no tiles, the next level tells glass from tissue that was lost.
        shown, _, _ = read(coarser)
        lost = ~scanned & is_stained(shown, WHITE) & shown.any(axis=2)
        overview[lost], scanned[lost] = shown[lost], True
    return overview, scanned, losses


def sample_tissue(reader: Reader, frame: Frame, tissue: Mask, glass_rgb: Rgb, each: Map = map) -> tuple[Pixels, Losses]:
    """Tissue pixels at the model's scale, as (pixels, 3), from seeded places all over the slide."""
    grid = Grid.over(frame, (_SAMPLE_PX, _SAMPLE_PX))
    shares = grid.cell_shares(tissue)
    # Each place draws its lot whatever the mask is, so that a slightly different mask gives nearly the same sample.
    lots = np.random.default_rng(0).random(shares.shape, np.float32)
    places = np.argwhere(shares > 0)
    places = places[np.sort(np.argsort((lots / np.maximum(shares, 1e-6))[shares > 0], kind="stable")[:_SAMPLES])]
    to_mask = np.array(tissue.shape) / (frame.bounds.height / frame.step_y, frame.bounds.width / frame.step_x)

    def read(boxes: Sequence[Box]) -> tuple[list[Pixels], Losses]:
        mosaic, found = Mosaic(reader, glass_rgb), []
        for box in boxes:
            rows, columns = (
                np.minimum((np.arange(start, stop) + 0.5) * scale, size - 1).astype(int)
                for start, stop, scale, size in zip(box[1::-1], box[:1:-1], to_mask, tissue.shape, strict=True)
            )
            found.append(mosaic.read(frame, box)[tissue[np.ix_(rows, columns)]])
        return found, mosaic.losses

    whole = Box(0, 0, frame.width_px, frame.height_px)
    boxes = [Box(*box).intersect(whole) for box in grid.model_boxes(places).tolist()]
    results = list(each(read, _batches(boxes, _SAMPLES // 4)))
    pixels = np.concatenate([np.empty((0, 3), np.uint8), *(part for found, _ in results for part in found)])
    return pixels[:: len(pixels) // _MAX_SAMPLED_PIXELS + 1], Losses.union(losses for _, losses in results)


def _batches(items: Sequence[_T], size: int) -> list[Sequence[_T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _resize_mask(mask: Mask, width_px: int, height_px: int) -> Mask:
    return cv2.resize(mask.view(np.uint8), (width_px, height_px), interpolation=cv2.INTER_NEAREST_EXACT).view(bool)
