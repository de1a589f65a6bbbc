"""The one way in which pixels change scale, in runs and in training alike."""

from typing import cast

import cv2

from wsi_engine.common.arrays import Pixels


def resize(image: Pixels, width_px: int, height_px: int) -> Pixels:
    """Resize by exact halvings, which average and are fast, then one bilinear step of less than 2x.

    A bilinear step alone aliases beyond 2x, and area averaging at an odd ratio is eight times slower.
    """
    while True:
        height, width = image.shape[:2]
        if (width, height) == (width_px, height_px):
            return image
        # At exactly 2x a bilinear step is the mean of each 2 x 2 square.
        size = (max(width_px, (width + 1) // 2), max(height_px, (height + 1) // 2))
        image = cast(Pixels, cv2.resize(image, size, interpolation=cv2.INTER_LINEAR))
