"""The colour and the noise of the bare glass."""

from dataclasses import dataclass

import numpy as np

from wsi_engine.common.arrays import Floats, Mask, Pixels, Rgb

PATCH_PX = 4
MOST_PATCHES_A_SIDE = 96
GLASS_CHROMA = 40
"""The most that tinted glass differs between its channels."""
GLASS_PINK = 20
"""The most that its green lies under the mean of its red and blue. Stain does the same, so this limit is tighter."""
DARKEST_GLASS = 90
DARKEST_GLIMPSE = 150
MOST_NOISE = 5
FILL_WHITE = 254
"""From here up, a pixel is more likely a scanner's fill than a picture of glass."""


@dataclass(frozen=True)
class Glass:
    """`noise` is a standard deviation in levels of 255. The defaults serve an image that shows no glass."""

    rgb: Rgb = (243, 243, 243)
    noise: float = 0.0


def find_glass(overview: Pixels, scanned: Mask | None) -> Glass:
    """Measure the glass on a lattice of small patches: those that are flat, bright and nearly colourless."""
    patches = _patches(overview, scanned)
    colours = patches.mean(axis=(1, 2))
    fill = colours.min(axis=1) >= FILL_WHITE
    pale, green = _could_be_glass(colours) & ~fill, colours[:, 1]
    if not pale.any():
        return _glimpsed(patches)
    noise = _noise(patches[pale, :, :, 1])
    bare = pale & (patches[..., 1].std(axis=(1, 2)) <= max(1.5, 1.5 * noise))
    share = bare.sum() / (~fill).sum()
    if share < (0.05 if fill.mean() > 0.2 else 0.005):
        return _glimpsed(patches)
    # Smooth pale tissue passes for glass so far, but it is scarce and something else in the image is brighter.
    if share < 0.2 and np.median(green[bare]) < np.percentile(green[~fill], 90) - 5:
        return _glimpsed(patches)
    # One real shade, and not a blend of two.
    shade = bare & (np.abs(green - np.percentile(green[bare], 60, method="nearest")) <= 4)
    rgb = _median(colours[shade])
    return Glass(rgb, noise * 1.7 if rgb[1] + 2 * noise > 255 else noise)  # Clipping at white hides half the noise.


def _glimpsed(patches: Floats) -> Glass:
    """With no stretch of glass in view, the brightest pixels show it through lumina and fat, if unstained."""
    pixels = patches.reshape(-1, 3)
    if not len(pixels):
        return Glass()
    rgb = _median(pixels[pixels[:, 1] >= np.percentile(pixels[:, 1], 99)])
    return Glass(rgb) if min(rgb) >= DARKEST_GLIMPSE and _could_be_glass(np.array([rgb], np.float32))[0] else Glass()


def _could_be_glass(colours: Floats) -> Mask:
    red, green, blue = colours.T
    untinted = (np.ptp(colours, axis=1) <= GLASS_CHROMA) & ((red + blue) / 2 - green <= GLASS_PINK)
    return np.asarray(untinted & (colours.min(axis=1) >= DARKEST_GLASS))


def _median(colours: Floats) -> Rgb:
    red, green, blue = (round(float(level)) for level in np.median(colours, axis=0))
    return red, green, blue


def _patches(overview: Pixels, scanned: Mask | None) -> Floats:
    """Wholly scanned squares, spread evenly over the scanned rows and columns, as (patch, y, x, channel)."""
    lines = []
    for axis, length in enumerate(overview.shape[:2]):
        side = min(PATCH_PX, length)
        starts = np.arange(0, length - side + 1, side)
        if scanned is not None:
            starts = starts[scanned.max(axis=1 - axis)[starts]]
        lines.append(starts[:: len(starts) // MOST_PATCHES_A_SIDE + 1, None] + np.arange(side))
    ys, xs = lines[0][:, None, :, None], lines[1][None, :, None, :]
    patches = overview[ys, xs]
    whole = np.ones(patches.shape[:2], bool) if scanned is None else scanned[ys, xs].all(axis=(2, 3))
    return np.asarray(patches[whole], np.float32)


def _noise(patches: Floats) -> float:
    """The noise of the quietest patches, which is not raised by fat or debris in the others."""
    spread = patches.std(axis=(1, 2))
    noise = float(np.percentile(spread, 10)) / 0.74  # The tenth percentile for 16 normal samples.
    if noise <= 1 or len(patches) < 16 or min(patches.shape[1:]) < PATCH_PX:
        return min(noise, 1.0)
    # Where no glass is in view, the grain of pale tissue must not be taken for noise. Noise is slight, is alike
    # everywhere, and differs as much between neighbours as between pixels further apart.
    near, far = (np.median(np.abs(patches[:, lag:] - patches[:, :-lag]).mean(axis=(1, 2))) for lag in (1, 2))
    if noise <= MOST_NOISE and np.percentile(spread, 60) <= 1.25 * noise and far <= 1.08 * near:
        return noise
    return 1.0
