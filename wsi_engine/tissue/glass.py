"""The colour and the noise of the bare glass."""

from dataclasses import dataclass

import numpy as np

from wsi_engine.arrays import Floats, Mask, Pixels, Rgb

PATCH_PX = 4
MOST_PATCHES_A_SIDE = 96
GLASS_CHROMA = 40
"""The most that tinted glass differs between its channels."""
GLASS_PINK = 20
"""The most that its green lies under the mean of its red and blue. Stain does the same, so this limit is tighter."""
DARKEST_GLASS = 90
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
    red, green, blue = colours.T
    fill = colours.min(axis=1) >= FILL_WHITE
    pale = (np.ptp(colours, axis=1) <= GLASS_CHROMA) & ((red + blue) / 2 - green <= GLASS_PINK)
    pale &= (colours.min(axis=1) >= DARKEST_GLASS) & ~fill
    otherwise = Glass((255, 255, 255)) if fill.any() else Glass()
    if not pale.any():
        return otherwise

    noise = _noise(patches[pale, :, :, 1])
    bare = pale & (patches[..., 1].std(axis=(1, 2)) <= max(1.5, 1.5 * noise))
    if bare.sum() < max(1, 0.005 * len(patches) if not fill.any() else 0.05 * (~fill).sum()):
        return otherwise
    # Smooth pale tissue passes for glass so far, but it is scarce and something else in the image is brighter.
    brightness = np.median(green[bare])
    if bare.sum() < 0.2 * (~fill).sum() and brightness < np.percentile(green[~fill], 90) - 5:
        return otherwise
    # One real shade, and not a blend of two.
    shade = bare & (np.abs(green - np.percentile(green[bare], 60, method="nearest")) <= 4)
    r, g, b = (round(float(level)) for level in np.median(colours[shade], axis=0))
    return Glass((r, g, b), noise)


def _patches(overview: Pixels, scanned: Mask | None) -> Floats:
    """Wholly scanned squares, spread evenly over the scanned rows and columns, as (patch, y, x, channel)."""
    lines = []
    for axis, length in enumerate(overview.shape[:2]):
        side = min(PATCH_PX, length)
        starts = np.arange(0, length - side + 1, side)
        if scanned is not None:
            starts = starts[scanned.any(axis=1 - axis)[starts]]
        lines.append(starts[:: len(starts) // MOST_PATCHES_A_SIDE + 1, None] + np.arange(side))
    ys, xs = lines[0][:, None, :, None], lines[1][None, :, None, :]
    patches = overview[ys, xs]
    whole = np.ones(patches.shape[:2], bool) if scanned is None else scanned[ys, xs].all(axis=(2, 3))
    return patches[whole].astype(np.float32)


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
