"""`overlay.jpg`: the heatmap over the slide, with the label, a legend and a scale bar below it."""

import math
from pathlib import Path

import numpy as np
import simplejpeg
from PIL import Image, ImageDraw, ImageFont

from wsi_engine.analysis import Analysis
from wsi_engine.arrays import Pixels, Rgb
from wsi_engine.outputs.colours import INK, UNREADABLE, class_colours
from wsi_engine.outputs.painting import hatch, paint_classes, paint_left_out, paint_outlines
from wsi_engine.outputs.words import class_name, headline
from wsi_engine.resample import resize
from wsi_engine.slide.mosaic import WHITE, filled
from wsi_engine.summary import NOTICE

_MIN_SIDE_PX = 760
_TEXT: Rgb = (25, 25, 25)


def write_overlay(analysis: Analysis, path: Path) -> None:
    picture = analysis.survey.picture
    if (zoom := _MIN_SIDE_PX / max(picture.shape[:2])) > 1:
        picture = resize(picture, round(picture.shape[1] * zoom), round(picture.shape[0] * zoom))
    painted = paint_classes(analysis, picture)
    paint_left_out(analysis, painted)
    paint_outlines(analysis, painted)
    height_px, width_px = painted.shape[:2]
    frame = analysis.heatmap.grid.frame
    caption = _caption(analysis, max(width_px, _MIN_SIDE_PX), frame.bounds.width * frame.mpp_x / width_px)
    page = filled(caption.shape[1], height_px + len(caption), WHITE)
    page[:height_px, :width_px], page[height_px:] = painted, caption
    path.write_bytes(simplejpeg.encode_jpeg(page, quality=88, colorsubsampling="420"))


def _caption(analysis: Analysis, width_px: int, mpp: float) -> Pixels:
    em = max(14, width_px // 70)
    font = ImageFont.load_default(em)
    areas = analysis.summary.area_mm2
    entries = [
        (f"{class_name(name)} {areas[name]:.2f} sq mm", rgb) for name, rgb in class_colours(analysis.card).items()
    ]
    entries += [("ink, left out", INK)] * bool(analysis.survey.ink.any())
    entries += [("unreadable", UNREADABLE)] * bool(analysis.unreadable.any())
    places, x, y = [], em, 3 * em
    for text, _ in entries:
        length = round(font.getlength(text)) + 3 * em
        if x + length > width_px and x > em:
            x, y = em, y + 2 * em
        places.append((x, y))
        x += length

    pixels = filled(width_px, y + 4 * em, WHITE)
    for (_, colour), (left, top) in zip(entries, places, strict=True):
        swatch = filled(em, em, colour)
        if colour in (INK, UNREADABLE):
            hatch(swatch, np.full((em, em), 255, np.uint8), colour)
        pixels[top : top + em, left : left + em] = swatch
    image = Image.fromarray(pixels)
    draw = ImageDraw.Draw(image)
    draw.line((0, 0, width_px, 0), _TEXT)
    draw.text((em, 1.5 * em), headline(analysis.summary), _TEXT, ImageFont.load_default(1.35 * em), "lm")
    for (text, _), (left, top) in zip(entries, places, strict=True):
        draw.text((left + 1.4 * em, top + em / 2), text, _TEXT, font, "lm")
    draw.text((em, y + 2.6 * em), f"Untinted areas were not analysed. {NOTICE}", (90, 90, 90), font, "lm")

    bar_um = _round_down(mpp * width_px / 6)
    right = width_px - em
    draw.rectangle((right - round(bar_um / mpp), 2 * em, right - 1, 2.3 * em), _TEXT)
    draw.text((right, 1.7 * em), f"{bar_um / 1000:g} mm" if bar_um >= 1000 else f"{bar_um:g} um", _TEXT, font, "rs")
    return np.asarray(image)


def _round_down(value: float) -> float:
    """To 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(value))
    return max(step * power for step in (0.5, 1, 2, 5) if step * power <= value)
