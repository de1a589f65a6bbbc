"""Morphology on planes of 0 and 255, which OpenCV handles at a byte a pixel."""

from collections.abc import Iterator
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

Plane = NDArray[np.uint8]
"""One channel. As a set of pixels it holds 0 and 255, so that `&`, `|` and `~` work on it."""


def span_px(length_um: float, mpp: float) -> int:
    """The odd number of pixels, at least 3, nearest to a length."""
    return max(3, int(length_um / mpp) | 1)


def within(plane: Plane, low: float, high: float = 255) -> Plane:
    """The pixels from `low` to `high`, both included."""
    if high >= 255:
        return cast(Plane, cv2.threshold(plane, int(low) - 1, 255, cv2.THRESH_BINARY)[1])
    # Values under `low` wrap round to above `high`.
    return cast(Plane, cv2.threshold(plane - np.uint8(low), int(high) - int(low), 255, cv2.THRESH_BINARY_INV)[1])


def minus(first: Plane, second: Plane) -> Plane:
    """The difference, stopping at zero."""
    return np.maximum(first, second) - second


def _morph(plane: Plane, operation: int, side_px: int) -> Plane:
    return cast(Plane, cv2.morphologyEx(plane, operation, np.ones((side_px, side_px), np.uint8)))


def grown(plane: Plane, side_px: int) -> Plane:
    """The greatest value in the square around each pixel."""
    return _morph(plane, cv2.MORPH_DILATE, side_px)


def closed(plane: Plane, side_px: int) -> Plane:
    """With the gaps, or dark details, that are narrower than the square filled."""
    return _morph(plane, cv2.MORPH_CLOSE, side_px)


def opened(plane: Plane, side_px: int) -> Plane:
    """Without the parts that are narrower than the square."""
    return _morph(plane, cv2.MORPH_OPEN, side_px)


def mean(plane: Plane, side_px: int) -> Plane:
    """The mean of the square around each pixel."""
    return cast(Plane, cv2.blur(plane, (side_px, side_px)))


def crowded(plane: Plane, side_px: int, share: float) -> Plane:
    """The pixels of a set that fills at least `share` of the square around them."""
    shares = cv2.blur(plane, (side_px, side_px), borderType=cv2.BORDER_CONSTANT)
    return plane & within(cast(Plane, shares), max(1, 255 * share))


def distance_px(plane: Plane) -> Plane:
    """The city-block distance to the nearest pixel outside the set, up to 255."""
    return cast(Plane, cv2.distanceTransform(plane, cv2.DIST_L1, 3, dstType=cv2.CV_8U))


def touching(plane: Plane, seeds: Plane) -> Plane:
    """The connected parts of a set that hold a seed. Flooding needs no four-byte image of labels."""
    flooded, waiting = plane.copy(), seeds & plane
    # Left to itself, OpenCV would allocate a whole mask for each flood.
    visited = np.zeros((plane.shape[0] + 2, plane.shape[1] + 2), np.uint8)
    for y in np.flatnonzero(waiting.max(axis=1)):
        while (row := waiting[y] & flooded[y])[x := int(row.argmax())]:
            cv2.floodFill(flooded, visited, (x, int(y)), (0,), flags=8)
    return plane ^ flooded


def plane_of(mask: NDArray[np.bool_]) -> Plane:
    return mask * np.uint8(255)


def pieces(plane: Plane, least_px: float, margin_px: int) -> Iterator[tuple[tuple[slice, slice], Plane]]:
    """Each connected part with at least this many pixels: its box with a margin, and the part within that box."""
    contours, nesting = cv2.findContours(plane, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    for index, contour in enumerate(contours):
        x, y, width, height = cv2.boundingRect(contour)
        if nesting[0, index, 3] >= 0 or width * height < least_px:
            continue
        left, top = max(0, x - margin_px), max(0, y - margin_px)
        box = np.s_[top : y + height + margin_px, left : x + width + margin_px]
        piece = np.zeros_like(plane[box])
        cv2.drawContours(piece, contours, index, (255,), cv2.FILLED, cv2.LINE_8, nesting, 1, (-left, -top))
        if cv2.countNonZero(piece) >= least_px:
            yield box, piece
