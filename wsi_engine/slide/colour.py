"""From stored samples to 8-bit RGB."""

import io
import re
from collections.abc import Callable, Sequence
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_engine.common.arrays import Pixels

_OUTLIERS = 0.002
"""The share of samples that may be hot pixels."""


def used_bits(pictures: Sequence[NDArray[Any]]) -> int:
    """Cameras put 10, 12 or 14 bits into 16, and rarely say so. A brightfield picture reaches into its top two."""
    parts = [picture[:: len(picture) // 512 + 1, :, :3].ravel() for picture in pictures]
    samples = np.concatenate([np.zeros(0, np.uint16), *parts])
    if not samples.any():
        return 16
    brightest = int(np.quantile(samples[samples > 0], 1 - _OUTLIERS, method="lower"))
    return max(8, (brightest.bit_length() + 1) // 2 * 2)


def to_8_bits(samples: NDArray[Any], bits: int | None = None) -> Pixels:
    if samples.dtype.itemsize == 1:
        return samples
    return cast(Pixels, np.minimum(samples >> ((bits or used_bits([samples])) - 8), 255).astype(np.uint8))


def to_rgb(samples: NDArray[Any], bits: int | None = None, *, premultiplied: bool = False) -> Pixels:
    """Bring 8- or 16-bit RGB or RGBA to 8-bit RGB. What is transparent becomes white, like glass."""
    pixels = to_8_bits(samples, bits)
    if pixels.shape[2] == 3:
        return pixels
    rgb = cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB)
    alpha = cv2.extractChannel(pixels, 3)
    if alpha.min() < 255:
        cover = cv2.cvtColor(alpha, cv2.COLOR_GRAY2RGB)
        rgb = cv2.add(rgb if premultiplied else cv2.multiply(rgb, cover, scale=1 / 255), cv2.bitwise_not(cover))
    return cast(Pixels, rgb)


def from_ycbcr(pixels: Pixels) -> Pixels:
    return cast(Pixels, cv2.cvtColor(pixels[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB))


def cmyk_converter(profile: bytes | None) -> Callable[[Pixels], Pixels]:
    """A function from CMYK to RGB. Unlike RGB, inks are far from the true colours without their ICC profile."""
    from PIL import Image, ImageCms

    transform = None
    if profile and profile[16:20] == b"CMYK":
        intent, flags = ImageCms.Intent.RELATIVE_COLORIMETRIC, ImageCms.Flags.BLACKPOINTCOMPENSATION
        screen = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), screen, "CMYK", "RGB", intent, flags)

    def convert(inks: Pixels) -> Pixels:
        image = Image.frombytes("CMYK", (inks.shape[1], inks.shape[0]), inks.tobytes())
        return np.asarray(transform.apply(image) if transform else image.convert("RGB"))

    return convert


def holds_ycbcr(pixels: Pixels) -> bool | None:
    """Whether the three components of a brightfield picture are Y, Cb and Cr or R, G and B; None if it does not show.

    Stain darkens R, G and B together, but moves Cb little. Glass is grey: three equal values, or Cb and Cr of 128.
    """
    step = max(1, min(pixels.shape[:2]) // 64)
    samples = pixels[::step, ::step].reshape(-1, 3).astype(np.float32)
    mean, spread = samples.mean(axis=0), samples.std(axis=0)
    chroma = np.abs(mean[1:] - 128).max()
    if spread[0] < 5:
        if abs(mean[0] - 128) > 40 and (chroma < 10 or np.ptp(mean) < 20):
            return bool(chroma < 10)
        return None
    if spread[1] < 0.4 * spread[0] and chroma < 50:
        return True
    if spread[1] > 0.7 * spread[0] and spread[2] > 1 and np.corrcoef(samples.T).min() > 0.5:
        return False
    return None


def rgb_order(names: Sequence[str], colours: Sequence[Sequence[int]]) -> list[int]:
    """Which channels are red, green and blue: by their names, else their display colours, else the first three."""
    found = (re.search(r"(?<![a-z])(red|green|blue|[rgb]$)(?![a-z])", name.lower()) for name in names)
    by_name = [match and "rgb".index(match[1][0]) for match in found]
    by_colour = [int(np.argmax(colour)) if np.count_nonzero(colour) == 1 else None for colour in colours]
    for primaries in (by_name, by_colour):
        if all(primaries.count(primary) == 1 for primary in range(3)):
            return [primaries.index(primary) for primary in range(3)]
    return [0, 1, 2]
