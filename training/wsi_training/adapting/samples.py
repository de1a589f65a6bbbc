"""The features of corrected tissue, and of other tissue on the same slides, read as a run reads them."""

import hashlib
from collections import Counter
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass

import numpy as np
import shapely

from wsi_engine.analysis.survey import Survey
from wsi_engine.common.arrays import Floats, Indices, Mask
from wsi_engine.common.names import SURVEY
from wsi_engine.errors import SlideError, UsageError
from wsi_engine.geometry.grid import Box, Grid
from wsi_engine.model import Card
from wsi_engine.outputs.decisions import region_outlines
from wsi_engine.outputs.detail import Detail
from wsi_engine.pipeline import lay_grid, make_lattice, survey_slide
from wsi_engine.slide.annotations import in_slide_pixels
from wsi_engine.slide.base import COPY_AGAIN, Reader
from wsi_engine.slide.mosaic import Mosaic
from wsi_engine.slide.opening import open_slide
from wsi_engine.slide.scale import check_scale, find_scale
from wsi_training.adapting.corrections import Case, Correction
from wsi_training.adapting.head import Head
from wsi_training.data.labels import SCALE_REMEDY

_BUDGET_PX = 2_000_000
"""The network sees about so many pixels for a correction, and for each of a slide's other places."""
_MOST_WINDOWS = 12
_MAX_UNOUTLINED_MM2 = 4


@dataclass(frozen=True)
class Sample:
    case: str
    """This and `id` are hashes, since the model's folder keeps them."""
    id: str
    group: str
    features: Floats
    """A row for each tile or, in a map, each cell."""
    allowed: Mask | None
    """Which classes are right. None for tissue that nobody corrected."""
    is_image: bool = False


def read_samples(case: Case, head: Head, card: Card, others: int) -> list[Sample]:
    """A sample for each correction that lies on tissue, and one of other tissue: `others` regions of each class."""
    opened: AbstractContextManager[Reader] = (
        Detail(case.summary).opened() if case.summary else closing(open_slide(case.path))
    )
    with opened as reader:
        survey = _survey(case, reader, card)
        lattice = make_lattice(reader, survey, card)[0]
        grid, windows = lay_grid(lattice.frame, card, survey.facts.is_one_field)
        tiles = grid.tiles_over(grid.cell_shares(survey.tissue) > (0.5 if card.cell_px else 0))
        owners = _owners(case, grid, tiles, survey, card)

        # The fullest windows of each correction; then of the leading regions, which are to stay; then any others.
        rng, count = np.random.default_rng(0), int(np.clip(_BUDGET_PX // np.prod(card.tile_px), 1, _MOST_WINDOWS))
        window_of = tiles // (windows.tiles_down, windows.tiles_across)

        def fullest(among: Mask, most: int = count) -> Indices:
            places, sizes = np.unique(window_of[among], axis=0, return_counts=True)
            return places[np.argsort(-(sizes + rng.random(len(sizes))))[:most]]

        wanted = [fullest(owners == at) for at, each in enumerate(case.corrections) if each.classes]
        if case.summary:
            outlines, taken = region_outlines(case.path, case.summary), Counter[str]()
            for region in case.summary.regions:
                if (
                    taken[region.label] < others
                    and (free := _inside(outlines[region.id], grid, tiles) & (owners < 0)).any()
                ):
                    wanted.append(fullest(free, (count + 3) // 4))
                    taken[region.label] += 1
        places = np.unique(np.concatenate([*wanted, fullest(owners < 0)]), axis=0)

        mosaic, margin = Mosaic(reader, lattice.glass_rgb), windows.margin_px // grid.x.tile_px
        rows = []
        for box in windows.boxes(places).tolist():
            cells = head.features(lattice.stain_fit.apply(mosaic.read(lattice.frame, Box(*box))))
            inner = slice(margin, -margin or None)
            rows += list(cells.reshape(*card.output_shape[:-1] or (1, 1), -1)[inner, inner].reshape(-1, cells.shape[1]))
    if not case.summary and (damage := survey.facts.losses.findings | mosaic.losses.findings):
        raise SlideError(f"{case.path}: is damaged ({min(damage)}). {COPY_AGAIN}")

    row_of, read = np.full(grid.shape, -1), windows.tiles_of(places)
    on_grid = (read < grid.shape).all(axis=1)
    row_of[tuple(read[on_grid].T)] = np.flatnonzero(on_grid)
    row_of[tuple(grid.tiles_over(grid.cell_shares(survey.mask_of(mosaic.losses.unreadable)) > 0).T)] = -1
    row_of, name, samples = row_of[tuple(tiles.T)], _hash(case.path.resolve()), []
    for at, correction in enumerate([None, *case.corrections], start=-1):
        own = row_of[(owners == at) & (row_of >= 0)]
        if len(own) and (correction is None or correction.classes):
            features = np.array([rows[each] for each in own])
            samples.append(_sample(name, case.group, features, correction, card))
    return samples


def _sample(case: str, group: str, features: Floats, correction: Correction | None, card: Card) -> Sample:
    if correction is None:
        return Sample(case, case, group, features, None)
    own = _hash(case, correction.outline and correction.outline.wkb, sorted(correction.classes))
    return Sample(case, own, group, features, np.isin(card.classes, list(correction.classes)), not correction.outline)


def _survey(case: Case, reader: Reader, card: Card) -> Survey:
    scale = find_scale(reader.info, case.summary.mpp if case.summary else case.mpp, remedy=SCALE_REMEDY)
    check_scale(reader.info, scale, card.mpp)
    if case.summary and SURVEY in case.summary.files:
        return Survey.load(case.path / SURVEY)
    return survey_slide(reader, scale)


def _owners(case: Case, grid: Grid, tiles: Indices, survey: Survey, card: Card) -> Indices:
    """For each tile, the position of the correction that holds there, or -1."""
    owners = np.full(len(tiles), -1)
    for at, correction in enumerate(case.corrections):
        if outline := correction.outline:
            outline = in_slide_pixels(outline, grid.frame.bounds) if correction.on_canvas else outline
            owners[_inside(outline, grid, tiles)] = at
        elif correction.classes <= set(card.lesion_classes) and survey.area_mm2(survey.tissue) > _MAX_UNOUTLINED_MM2:
            raise UsageError(
                f"{case.path}: has over {_MAX_UNOUTLINED_MM2} mm² of tissue, so one label does not say where the "
                "lesion is. Outline it, with `wsi-engine view` or in an annotations file."
            )
        else:
            owners[:] = at
    return owners


def _inside(outline: shapely.Geometry, grid: Grid, tiles: Indices) -> Mask:
    """The tiles whose centres lie in an outline or, if it is too small for that, the one whose centre is nearest."""
    boxes = grid.slide_boxes(tiles)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    shapely.prepare(outline)
    inside = np.asarray(shapely.intersects_xy(outline, centres))
    if len(tiles) and not inside.any():
        nearest = np.abs(centres - shapely.get_coordinates(shapely.point_on_surface(outline))).max(axis=1).argmin()
        inside[nearest] = shapely.intersects(shapely.box(*boxes[nearest]), outline)
    return inside


def _hash(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
