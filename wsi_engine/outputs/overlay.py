"""`overlay.jpg`: the heatmap over the slide, above the label, a legend and a scale bar. Also its thumbnail."""

import re
import unicodedata
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from wsi_engine.analysis.record import Analysis
from wsi_engine.common.arrays import Pixels, Rgb
from wsi_engine.geometry.resample import resize
from wsi_engine.outputs.colours import OUTLINE, RAMP, class_colours
from wsi_engine.outputs.painting import fit, left_out, mark, paint_heatmap, paint_outlines, scale_bar, to_jpeg
from wsi_engine.outputs.words import area, class_name, headline, number, shown_channels, tint_note
from wsi_engine.slide.mosaic import WHITE, filled
from wsi_engine.summary import NOTICE

_MIN_SIDE_PX = 900
_THUMBNAIL_PX = 224
_FAINT: Rgb = (90, 96, 104)
_ALARM: Rgb = (160, 30, 20)


def write_thumbnail(analysis: Analysis, path: Path) -> None:
    path.write_bytes(to_jpeg(paint_heatmap(analysis, fit(analysis.survey.picture, _THUMBNAIL_PX))))


def write_overlay(analysis: Analysis, path: Path) -> None:
    picture = analysis.survey.picture
    painted = paint_heatmap(analysis, fit(picture, max(_MIN_SIDE_PX, *picture.shape)))
    paint_outlines(analysis, painted)
    height_px, width_px = painted.shape[:2]
    frame = analysis.heatmap.grid.frame
    caption = _caption(analysis, max(width_px, _MIN_SIDE_PX), frame.bounds.width * frame.mpp_x / width_px)
    page = filled(caption.shape[1], height_px + len(caption), WHITE)
    left = (caption.shape[1] - width_px) // 2
    page[:height_px, left : left + width_px], page[height_px:] = painted, caption
    path.write_bytes(to_jpeg(page))


def _legend(analysis: Analysis, side_px: int) -> list[tuple[str, Pixels, str]]:
    """Each entry's swatch or colour bar, with the text before and after it."""
    summary, colours, entries = analysis.summary, class_colours(analysis.card), []
    if summary.values:
        name, (low, high) = next(iter(summary.display_ranges().items()))
        bar = resize(np.ascontiguousarray(RAMP[None]), 12 * side_px, side_px)
        entries.append((f"{class_name(name)[:40]}:  {number(low)} ", bar, number(high)))
    for name in shown_channels(summary):
        if summary.area_mm2.get(name):
            swatch = filled(side_px, side_px, colours[name])
            entries.append(("", swatch, f"{class_name(name)} {area(summary.area_mm2[name])} mm²"))
    for kind in left_out(analysis):
        swatch = filled(side_px, side_px, kind.colour)
        mark(swatch, np.full((side_px, side_px), 255, np.uint8), kind)
        entries.append(("", swatch, kind.name))
    return [(_plain(before), swatch, _plain(after)) for before, swatch, after in entries]


def _caption(analysis: Analysis, width_px: int, mpp: float) -> Pixels:
    em, summary = max(15, width_px // 64), analysis.summary
    small, font, large = (ImageFont.load_default(em * size) for size in (0.7, 1, 1.5))
    legend, places, x, y = _legend(analysis, em), [], em, round(3.4 * em)
    for before, swatch, after in legend:
        length = round(font.getlength(before + after) + swatch.shape[1] + 2.4 * em)
        if x + length > width_px and x > em:
            x, y = em, y + round(1.7 * em)
        places.append((x, y))
        x += length

    image = Image.new("RGB", (width_px, y + 5 * em), WHITE)
    draw = ImageDraw.Draw(image)
    draw.line((0, 0, width_px, 0), _FAINT)
    draw.text((em, 2.2 * em), _plain(headline(summary)), OUTLINE if summary.status == "ok" else _ALARM, large, "ls")
    for (before, swatch, after), (left, top) in zip(legend, places, strict=True):
        draw.text((left, top + 0.85 * em), before, OUTLINE, font, "ls")
        if before:
            left += round(font.getlength(before) + 0.4 * em)
        image.paste(Image.fromarray(swatch), (left, top))
        left += swatch.shape[1] + round(0.4 * em)
        text = re.sub(r"(?<= mm)2$", "", after)  # the font has no raised 2, so a small one is drawn
        draw.text((left, top + 0.85 * em), text, OUTLINE, font, "ls")
        if text != after:
            draw.text((left + font.getlength(text), top + 0.5 * em), "2", OUTLINE, small, "ls")
    draw.text((em, y + 2.8 * em), tint_note(summary), _FAINT, font, "ls")
    draw.text((em, y + 4.2 * em), _plain(f"{NOTICE} Model: {summary.model.name}"), _FAINT, font, "ls")

    bar_um, bar_text = scale_bar(mpp * width_px / 6)
    right = width_px - em
    draw.rectangle((right - round(bar_um / mpp), 2 * em, right - 1, 2.25 * em), OUTLINE)
    draw.text((right, 1.6 * em), bar_text, OUTLINE, font, "rs")
    return np.asarray(image)


def _plain(text: str) -> str:
    """Pillow's own font has no accents, and an anchored text must be one line."""
    letters = unicodedata.normalize("NFKD", " ".join(text.split()))
    return "".join(letter for letter in letters if not unicodedata.combining(letter))
