"""Deciding a slide's scale. Nothing is ever analysed at a scale that we do not know."""

import math
from dataclasses import dataclass
from typing import Literal

from wsi_engine.errors import SlideError
from wsi_engine.options import MPP_RANGE
from wsi_engine.slide.base import SlideInfo

ScaleSource = Literal["option", "file", "objective power", "default"]
MAX_UPSAMPLING = 2.0
MAX_SIDE_MM = 500
_MAX_STATED_MPP = 40
"""Coarser claims are a printer's dots per inch: 600 dpi is 42 um/px."""
_UM_IN = {"nm": 1e-3, "um": 1, "mm": 1e3, "cm": 1e4, "m": 1e6, "micron": 1, "inch": 25_400}
_UM_IN |= {"nanometer": 1e-3, "micrometer": 1, "millimeter": 1e3, "centimeter": 1e4, "meter": 1e6}
_MPP_AT_1X = 10.0
_SAME_SCALE = 1.1
"""Scales within this ratio agree: people round a scanner's 0.467 to 0.5."""
_USUAL = "about 0.25 for a 40x scan, 0.5 for 20x"
_GIVE_DEFAULT = f"Give its scale with --default-mpp ({_USUAL}), which changes no other slide's own."
_GIVE_MPP = f"Give this slide's true scale with --mpp or in a list ({_USUAL})."


@dataclass(frozen=True)
class Scale:
    mpp: tuple[float, float]
    source: ScaleSource
    doubts: tuple[str, ...] = ()


def number(text: str | None) -> float | None:
    """A finite number from a file's metadata, which some scanners write with a decimal comma."""
    try:
        value = float((text or "").replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def micrometres(unit: str) -> float:
    """How many um a unit of length is, by its symbol or name; 0 if it is none."""
    name = unit.strip().lower().replace("\\u00b5", "u").replace("µ", "u").replace("μ", "u")
    return _UM_IN.get(name.removesuffix("s").replace("metre", "meter"), 0)


def pair(x: float | None, y: float | None) -> tuple[float, float] | None:
    return (x, y) if x and y else None


def find_scale(
    info: SlideInfo, override: float | None = None, default: float | None = None, *, remedy: str = _GIVE_DEFAULT
) -> Scale:
    """`override` comes before the file's own scale, and `default` is used only where the file has none.

    `remedy` is for a command that has no --default-mpp.
    """
    own = _own_scale(info)
    if override is not None:
        doubts: tuple[str, ...] = ()
        if own and not own.doubts and any(not 1 / _SAME_SCALE <= override / mpp <= _SAME_SCALE for mpp in own.mpp):
            doubts = (f"It was analysed at the given {override:.4g} um/px, but its file implies {own.mpp[0]:.4g}.",)
        return Scale((override, override), "option", doubts)
    if own:
        return own
    if default is not None:
        return Scale((float(default), float(default)), "default")
    stated = info.stated_mpp
    cause = f"states a scale of {stated[0]:.4g} um/px, which no slide scanner has" if stated else "states no scale"
    raise SlideError(f"{info.path}: {cause}. {remedy}")


def _own_scale(info: SlideInfo) -> Scale | None:
    stated, doubts = info.stated_mpp, (info.scale_doubt,) if info.scale_doubt else ()
    if stated and MPP_RANGE[0] <= min(stated) and max(stated) <= _MAX_STATED_MPP:
        return Scale(stated, "file", doubts)
    if info.objective_power and 1 <= info.objective_power <= 100:
        mpp = _MPP_AT_1X / info.objective_power
        return Scale((mpp, mpp), "objective power", doubts)
    return None


def check_scale(info: SlideInfo, scale: Scale, model_mpp: float) -> None:
    """Refuse a scan too coarse for the model, or one that would be larger than any glass slide."""
    coarsest = max(scale.mpp)
    if coarsest > model_mpp * MAX_UPSAMPLING * 1.001:
        raise SlideError(
            f"{info.path}: at {coarsest:.4g} um/px it is too coarse for this model, which needs "
            f"{model_mpp * MAX_UPSAMPLING:.4g} um/px or finer. Use a finer scan or, if its scale is wrong, give --mpp."
        )
    side_mm = max(info.bounds.width * scale.mpp[0], info.bounds.height * scale.mpp[1]) / 1000
    if side_mm > MAX_SIDE_MM:
        raise SlideError(f"{info.path}: would be {side_mm:.0f} mm long; the limit is {MAX_SIDE_MM} mm. {_GIVE_MPP}")
