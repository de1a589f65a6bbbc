"""One look over a slide: its scale, its tissue, and one stain fit."""

import math

import cv2
import numpy as np

from wsi_engine.analysis.survey import Facts, Survey, is_stained
from wsi_engine.common.arrays import Mask, Pixels
from wsi_engine.errors import SlideError
from wsi_engine.execution.mapping import Map
from wsi_engine.geometry.grid import Frame
from wsi_engine.geometry.resample import resize
from wsi_engine.model import Card
from wsi_engine.pipeline.overview import read_overview
from wsi_engine.pipeline.stain_sample import sample_tissue
from wsi_engine.slide.base import NOT_BRIGHTFIELD, Reader, SlideInfo
from wsi_engine.slide.mosaic import Losses
from wsi_engine.slide.scale import check_scale, find_scale
from wsi_engine.stain import StainFit, fit_stain, looks_like_he
from wsi_engine.tissue import MASK_MPP, Tissue, brightfield_problem, find_tissue

_MAX_MASK_PX = 25_000_000
_PICTURE_PX = (1000, 2400)
"""The longer side of the picture for people: at least the first where the slide has as many, at most the second."""
_CUT_UM = 400
_MUCH_INK = 0.05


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
    overview, scanned, overview_losses = read_overview(reader, *overview_px, each=each)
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


def _resize_mask(mask: Mask, width_px: int, height_px: int) -> Mask:
    return cv2.resize(mask.view(np.uint8), (width_px, height_px), interpolation=cv2.INTER_NEAREST_EXACT).view(bool)
