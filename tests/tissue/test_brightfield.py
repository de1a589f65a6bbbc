import cv2
import numpy as np

from tests.tissue.pictures import grain, on_glass, pixels
from wsi_engine.tissue import brightfield_problem


def test_grey_images_masks_and_dark_fields_are_problems(field):
    for image in (field, on_glass(field)):
        assert "greyscale" in brightfield_problem(np.repeat(image[..., 1:2], 3, axis=2))
    disc = cv2.circle(np.zeros((300, 300, 3), np.uint8), (150, 150), 90, (255, 255, 255), -1)
    for image in (disc, disc // 255, disc * 0):
        assert "mask" in brightfield_problem(image)
    cells = [np.clip(grain((300, 300), seed) - 0.3, 0, None)[..., None] * 150 for seed in range(3)]
    for channels in ([(0, 0, 1)], [(0, 0, 1), (0, 1, 0)], [(0, 0, 1), (0, 1, 0), (1, 0, 0)], [(1, 0.3, 1)]):
        for background in (0, 20):
            image = pixels(background + sum(cell * colour for cell, colour in zip(cells, channels, strict=False)))
            assert "fluorescence" in brightfield_problem(image)


def test_green_pen_over_tissue_is_not_fluorescence(data):
    marked = cv2.imread(str(data / "pen/green-pen.png"))[..., ::-1]
    for shrink in (1, 2, 3, 4):
        assert (
            brightfield_problem(cv2.resize(marked, None, fx=1 / shrink, fy=1 / shrink, interpolation=cv2.INTER_AREA))
            is None
        )
