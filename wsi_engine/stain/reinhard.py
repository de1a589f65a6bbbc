"""Reinhard's method: match the mean and deviation of each CIELAB axis."""

import cv2
import numpy as np

from wsi_engine.stain.sample import Doubles
from wsi_engine.stain.spec import LabStatistics

_LEAST_DEVIATION = 0.01


def _convert(rows: Doubles, code: int) -> Doubles:
    return np.asarray(cv2.cvtColor(rows.astype(np.float32)[None], code)[0], np.float64)


def measure_lab(rgb: Doubles) -> LabStatistics:
    """The statistics of rows of RGB from 0 to 255."""
    lab = _convert(rgb / 255, cv2.COLOR_RGB2Lab)
    deviation = np.maximum(lab.std(axis=0), _LEAST_DEVIATION)
    return LabStatistics(mean=lab.mean(axis=0).tolist(), deviation=deviation.tolist())


def colour_transfer(rgb: Doubles, source: LabStatistics, target: LabStatistics, max_gain: float) -> Doubles:
    """The 3 x 4 affine map of RGB that comes closest to the transfer on these pixels.

    Over the colours of one slide the two differ by a few levels, and the map costs a fraction of a trip through CIELAB.
    """
    gains = np.clip(np.divide(target.deviation, source.deviation), 1 / max_gain, max_gain)
    lab = (_convert(rgb / 255, cv2.COLOR_RGB2Lab) - source.mean) * gains + target.mean
    change = 255 * _convert(lab, cv2.COLOR_Lab2RGB) - rgb
    centred = rgb - rgb.mean(axis=0)
    # The ridge leaves alone the directions in which the sample does not vary.
    slope = np.linalg.solve(centred.T @ centred + len(rgb) * np.eye(3), centred.T @ change).T
    return np.column_stack([np.eye(3) + slope, change.mean(axis=0) - slope @ rgb.mean(axis=0)])
