"""Labelled pixels to cut tiles from, read with the engine's own readers, tissue mask and stain fit."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from wsi_engine.analysis.survey import Survey
from wsi_engine.common.arrays import Indices, Pixels, Rgb
from wsi_engine.errors import SlideError, UsageError
from wsi_engine.geometry.grid import Box, Frame, Grid
from wsi_engine.model import Card
from wsi_engine.pipeline import make_lattice, survey_slide
from wsi_engine.slide.base import COPY_AGAIN
from wsi_engine.slide.mosaic import Mosaic
from wsi_engine.slide.opening import open_slide
from wsi_engine.slide.scale import check_scale, find_scale
from wsi_engine.stain import StainFit
from wsi_training.data.labels import SCALE_REMEDY, Example, Vocabulary
from wsi_training.data.outlines import labelled_areas
from wsi_training.progress import Report

MAX_FIELDS_A_LABEL = 200
"""Of one slide. More are drawn from at random."""
_FIELD_TILES = 1.5
"""The side of a slide's field, in tiles: room to shift and turn one."""
_FIELD_CROPS = 2
"""The same for a map, in crops."""
_LEAST_INSIDE = 0.75
_LEAST_TISSUE = 0.25
_MAX_LISTED = 10

Areas = dict[str, BaseGeometry]
"""By label, the most severe first."""


@dataclass(frozen=True)
class Field:
    """A whole small image, or a window of a slide, in its own colours."""

    pixels: Pixels
    step: float
    """How many of its pixels one pixel of the model spans."""
    label: str
    group: str
    glass_rgb: Rgb
    stain_fit: StainFit
    outlines: Areas | None = None
    """For a map, where each label holds, in the field's pixels. None where `label` holds everywhere."""


def read_fields(
    examples: Sequence[Example], card: Card, finest: float, scratch: Path, report: Report
) -> dict[Example, list[Field]]:
    """Read every example, or name those that cannot be read. `finest` is the least scale of a tile, 1 being the card's.

    The pixels are mapped from a nameless file in `scratch`, so that a data set need not fit in memory.
    """
    found: dict[Example, list[tuple[Field, int, tuple[int, ...]]]] = {}
    problems = []
    with tempfile.TemporaryFile(dir=scratch) as file:
        for example in examples:
            found[example] = []
            try:
                for field in _fields_of(example, card, min(finest, 1)):
                    found[example].append(
                        (replace(field, pixels=np.empty(0, np.uint8)), file.tell(), field.pixels.shape)
                    )
                    file.write(field.pixels.tobytes())
            except (SlideError, UsageError) as error:
                problems.append(str(error))
            report(len(found), len(examples), "")
        if problems:
            listed = " ".join(problems[:_MAX_LISTED])
            raise UsageError(f"{len(problems)} of {len(examples)} examples cannot be trained on. {listed}")
        file.flush()
        stored = np.memmap(file, np.uint8, "r")
    return {
        example: [replace(field, pixels=np.ndarray(shape, np.uint8, stored, offset)) for field, offset, shape in fields]
        for example, fields in found.items()
    }


def _fields_of(example: Example, card: Card, finest: float) -> Iterator[Field]:
    with closing(open_slide(example.path)) as reader:
        scale = find_scale(reader.info, example.mpp, remedy=SCALE_REMEDY)
        check_scale(reader.info, scale, card.mpp)
        survey = survey_slide(reader, scale)
        lattice, losses = make_lattice(reader, survey, card)
        facts, model = survey.with_losses(losses).facts, lattice.frame
        # Keep the detail that zooming in will need, but no more than the file has.
        step = max(1, min(1 / finest, model.step_x))
        frame = replace(model, step_x=model.step_x / step, step_y=model.step_y / step)
        whole = example.label if facts.is_one_field else None
        areas = {} if whole else _areas(example, card, model)
        if whole:
            windows = [(whole, _whole(model, card))]
        elif card.output == "map":
            windows = list(_map_windows(areas, example, card, survey, model))
        else:
            windows = list(_windows(areas, example, card, survey, model))
        if not windows:
            raise SlideError(f"{example.path}: has no labelled tissue as large as half a tile. Leave it out.")
        mosaic = Mosaic(reader, facts.glass_rgb)
        for label, box in windows:
            pixels = mosaic.read(frame, box.scaled(step, step))
            outlines = _within(areas, box, step) if example.annotations and card.output == "map" else None
            yield Field(pixels, step, label, example.group, facts.glass_rgb, lattice.stain_fit, outlines)
        if damage := facts.losses.findings | mosaic.losses.findings:
            raise SlideError(f"{example.path}: is damaged ({min(damage)}). {COPY_AGAIN}")


def _whole(model: Frame, card: Card) -> Box:
    """All of an image, in model pixels. One smaller than a tile is padded with glass, as in a run."""
    width, height = int(model.bounds.width / model.step_x), int(model.bounds.height / model.step_y)
    if card.output == "map":  # glass would take the image's label
        return Box(0, 0, max(width, 1), max(height, 1))
    return Box(0, 0, max(width, card.tile_width_px), max(height, card.tile_height_px))


def _areas(example: Example, card: Card, frame: Frame) -> Areas:
    """Where each label holds, in model pixels. A slide with one label has it everywhere."""
    if example.annotations:
        areas = labelled_areas(example.annotations, card, frame.bounds)
    else:
        areas = {str(example.label): shapely.box(0, 0, frame.bounds.width, frame.bounds.height)}
    return {
        label: shapely.transform(area, lambda xy: xy / (frame.step_x, frame.step_y)) for label, area in areas.items()
    }


def _within(areas: Areas, box: Box, step: float) -> Areas:
    """The parts that lie in a box, in the pixels of its field."""
    parts = {label: area.intersection(shapely.box(*box)) for label, area in areas.items()}
    return {
        label: shapely.transform(part, lambda xy: (xy - box[:2]) * step) for label, part in parts.items() if part.area
    }


def _map_windows(areas: Areas, example: Example, card: Card, survey: Survey, frame: Frame) -> Iterator[tuple[str, Box]]:
    """Boxes in model pixels, each under the most severe label of which it holds a cell or more."""
    side = card.tile_width_px * _FIELD_CROPS
    grid = Grid.over(frame, (side, side), overlap=1 / 2, move_last_in=True)
    slide = _whole(frame, card)
    boxes = [Box(*box).intersect(slide) for box in _all_boxes(grid).tolist()]
    if not example.annotations:
        boxes = [box for box in boxes if _tissue_share(survey, frame, box) >= _LEAST_TISSUE]
    for label, area in areas.items():
        holds = [shapely.box(*box).intersection(area).area >= (card.cell_px or 1) ** 2 for box in boxes]
        yield from _some(label, list(compress(boxes, holds)))
        boxes = [box for box, taken in zip(boxes, holds, strict=True) if not taken]


def _all_boxes(grid: Grid) -> Indices:
    return grid.model_boxes(np.argwhere(np.ones((len(grid.y.tiles[0]), len(grid.x.tiles[0])))))


def _some(label: str, boxes: Sequence[Box]) -> Iterator[tuple[str, Box]]:
    for index in np.sort(np.random.default_rng(0).permutation(len(boxes))[:MAX_FIELDS_A_LABEL]):
        yield label, boxes[index]


def _windows(areas: Areas, example: Example, card: Card, survey: Survey, frame: Frame) -> Iterator[tuple[str, Box]]:
    """Boxes in model pixels that lie mostly inside one label's area."""
    tile = np.array([card.tile_width_px, card.tile_height_px])
    width, height = (tile * _FIELD_TILES).astype(int).tolist()
    grid = Grid.over(frame, (width, height), overlap=1 / 3, move_last_in=True)
    boxes = _all_boxes(grid)
    squares = shapely.box(*boxes.T)
    meanings = Vocabulary(card.classes, card.carcinoma_classes).meanings
    for label, outline in areas.items():
        chosen = []
        for part in shapely.get_parts(outline):
            inside = boxes[shapely.area(shapely.intersection(squares, part)) >= _LEAST_INSIDE * width * height]
            if not len(inside) and part.area >= tile.prod() / 2:  # a small lesion gets one tile, centred on it
                corner = (np.array(part.representative_point().coords[0]) - tile / 2).astype(int)
                inside = np.array([[*corner, *corner + tile]])
            chosen += [Box(*box) for box in inside.tolist()]
        # An outline drawn as normal may hold glass and fat on purpose. Glass is never a lesion.
        if not example.annotations or meanings[label] & set(card.lesion_classes):
            chosen = [box for box in chosen if _tissue_share(survey, frame, box) >= _LEAST_TISSUE]
        yield from _some(label, chosen)


def _tissue_share(survey: Survey, frame: Frame, box: Box) -> float:
    on_canvas = box.scaled(frame.step_x, frame.step_y).moved(*frame.bounds[:2])
    tissue = survey.tissue[survey.place(on_canvas, survey.tissue.shape)]
    return float(tissue.mean()) if tissue.size else 0
