"""Choosing one plane of a focal stack."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from wsi_engine.geometry.resample import resize
from wsi_engine.slide.base import unsupported
from wsi_engine.slide.formats.direct import TiledImage

_SAMPLED_TILES = 8
_MAX_DIFFERENCE = 25
"""In 8-bit levels, between coarse pictures of one tile in two planes."""


def sharpest_plane(path: Path, planes: Sequence[TiledImage]) -> tuple[int, tuple[str, ...]]:
    """The index of the plane with most detail, and a note that says so if there was a choice."""
    if len(planes) == 1:
        return 0, ()
    byte_counts = np.max([plane.byte_counts for plane in planes], axis=0).ravel()
    busy = np.argsort(-byte_counts, kind="stable")[: np.count_nonzero(byte_counts >= byte_counts.max() / 2)]
    detail, compared, unlike = np.zeros(len(planes)), 0, 0
    for index in busy[:: len(busy) // _SAMPLED_TILES + 1].tolist():
        coarse = []
        for number, plane in enumerate(planes):
            if (tile := plane.try_tile(index)) is not None:
                # The slight blur keeps a camera's noise, which is alike in every plane, from deciding.
                detail[number] += cv2.Laplacian(cv2.GaussianBlur(tile, (3, 3), 0), cv2.CV_32F).var()
                coarse.append(resize(tile, 2, 2))
        if coarse:
            compared += 1
            unlike += np.ptp(coarse, axis=0).mean() > _MAX_DIFFERENCE
    if 2 * unlike > compared:
        raise unsupported(path, "holds different pictures as if they were focal planes", "Save each as a file.")
    best = int(detail.argmax())
    return best, (f"Of {len(planes)} focal planes, the sharpest was analysed: number {best + 1}.",)
