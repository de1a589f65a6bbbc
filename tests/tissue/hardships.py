"""What can happen to a section, simulated on pixels. Each takes the place as a mask, and gives new pixels."""

import cv2
import numpy as np

from tests.tissue.pictures import pixels

PENS = {
    "black": (20, 20, 25),
    "green": (30, 130, 80),
    "blue": (30, 60, 175),
    "red": (205, 35, 45),
    "violet": (120, 50, 160),
    "pink": (240, 100, 180),
    "orange": (240, 140, 30),
}
LIGHT = 226


def disc(image, centre, radius_px, width_px=-1):
    return cv2.circle(np.zeros(image.shape[:2], np.uint8), centre, radius_px, 1, width_px)


def band(image, start, end, width_px):
    return cv2.line(np.zeros(image.shape[:2], np.uint8), start, end, 1, width_px)


def blend(image, other, place, opacity=1.0):
    weights = cv2.GaussianBlur(place * np.float32(opacity), (0, 0), 1.5)
    return cv2.blendLinear(image, np.ascontiguousarray(np.broadcast_to(other, image.shape)), 1 - weights, weights)


def blurred(image, place, sigma_px):
    return blend(image, cv2.GaussianBlur(image, (0, 0), sigma_px), place)


def painted(image, place, colour, opacity):
    return blend(image, np.uint8(colour), place, opacity)


def dyed(image, place, colour):
    """Real pen filters the light, and does not mix with it."""
    return blend(image, pixels(image * np.float32(colour) / 255), place)


def folded(image, place):
    return blend(image, cv2.multiply(image, np.roll(image, (40, 25), (0, 1)), scale=1 / LIGHT), place)


def under_a_bubble(image, centre, radius_px):
    return blend(
        painted(image, disc(image, centre, radius_px), (LIGHT,) * 3, 0.4), image // 3, disc(image, centre, radius_px, 9)
    )


def restained(image, strength):
    return cv2.LUT(image, pixels(LIGHT * (np.arange(256) / LIGHT) ** strength))


def with_dab(image):
    """Its haematoxylin stays, its darkest parts turn brown, and its eosin goes."""
    amount = np.log(LIGHT / np.maximum(image[..., :1], 1)).clip(0)
    return pixels(LIGHT * np.exp(-amount * np.where(amount > 0.5, (0.5, 0.9, 1.3), (1, 1.05, 0.45))))
