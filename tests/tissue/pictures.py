"""Overviews of made-up tissue, pen and glass."""

import cv2
import numpy as np
import openslide

from wsi_engine.geometry.resample import resize
from wsi_engine.tissue import MASK_MPP

GLASSES = [(255, 255, 255), (240, 240, 240), (180, 180, 180), (240, 234, 208), (214, 226, 244), (244, 226, 236)]
PENS = {"black": (22, 22, 28), "blue": (30, 60, 175), "green": (25, 135, 85), "red": (205, 35, 45)}
FIELD = np.s_[100:300, 150:350]


def shrunk(image, mpp):
    height, width = (max(1, round(side * mpp / MASK_MPP)) for side in image.shape[:2])
    return resize(np.ascontiguousarray(image), width, height)


def overview_of(path, mpp):
    """The overview and where it was scanned."""
    with openslide.OpenSlide(path) as slide:
        level = slide.get_best_level_for_downsample(MASK_MPP / mpp)
        rgba = np.array(slide.read_region((0, 0), level, slide.level_dimensions[level]))
        mpp = min(MASK_MPP, mpp * slide.level_downsamples[level])
    rgba[rgba[..., 3] == 0, :3] = 255
    return shrunk(rgba[..., :3], mpp), shrunk(rgba[..., 3], mpp) == 255


def pixels(levels):
    return np.clip(np.rint(levels), 0, 255).astype(np.uint8)


def grain(shape, seed=0):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=shape), (0, 0), 0.7)
    return noise / noise.std()


def stained(nuclei=(0.65, 0.85, 0.35), stroma=(0.08, 0.42, 0.18), amount=0.5, shape=(200, 200)):
    """Made-up tissue under white light, from the optical densities of two stains."""
    first = np.clip(amount + 0.3 * grain(shape, 1), 0, None)[..., None]
    second = np.clip(0.7 + 0.2 * grain(shape, 2), 0, None)[..., None]
    return pixels(255 * np.exp(-first * nuclei - second * stroma))


def on_glass(field=None, glass=(240, 240, 240)):
    light = np.ones((400, 500, 3))
    if field is not None:
        light[FIELD] = field / 255
    return pixels(light * glass)


def drawn(image, start, end, colour, width=30, opacity=1.0):
    """The image with a soft-edged stroke, and where the stroke is."""
    stroke = cv2.line(np.zeros(image.shape[:2], np.uint8), start, end, 255, width, cv2.LINE_AA)
    cover = cv2.GaussianBlur(stroke / 255, (0, 0), 0.7)[..., None]
    return pixels(image + (np.array(colour) - image) * cover * opacity), cover[..., 0] > 0.5


def near(mask, px):
    return cv2.dilate(mask.astype(np.uint8), np.ones((2 * px + 1, 2 * px + 1))) > 0


def jpeg(image, quality):
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], cv2.IMREAD_COLOR)


def noisy(image, sigma):
    return pixels(image + np.random.default_rng(0).normal(0, sigma, image.shape))


def vignetted(image):
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in image.shape[:2]), indexing="ij")
    return pixels(image * (1 - (x**2 + y**2)[..., None] * (0.1, 0.11, 0.12)))


def two_shades(image):
    return np.hstack([pixels(image[:, :120] * (0.88, 0.86, 0.89)), image[:, 120:]])


def margins(image, level):
    image = image.copy()
    image[:60], image[:, 420:] = level, level
    return image


FAULTS = {
    "clean": lambda image: image,
    "noise": lambda image: noisy(image, 3),
    "jpeg": lambda image: jpeg(noisy(image, 2), 70),
    "vignette": vignetted,
    "two shades": two_shades,
    "black margins": lambda image: margins(image, 0),
    "white margins": lambda image: margins(image, 255),
}
IN_FIELD = np.zeros((400, 500), bool)
IN_FIELD[FIELD] = True


def assert_just_the_field(found, apart_from=None):
    wanted = IN_FIELD if apart_from is None else IN_FIELD & ~near(apart_from, 6)
    assert found.mask[wanted].mean() > 0.98
    assert not found.mask[~near(IN_FIELD, 12)].any()


KINDS = {
    "lymphoid": stained(amount=2.2),
    "blood": stained(nuclei=(0.15, 1.1, 0.95), amount=1.2),
    "counterstain": stained(nuclei=(0.75, 0.65, 0.28), stroma=(0.05, 0.05, 0.03)),
    "DAB": stained(nuclei=(0.45, 0.8, 1.15), stroma=(0.25, 0.22, 0.1), amount=1.0),
}
