"""Stain normalisation. Each method is a fit, made once a slide, and a cheap map of each pixel's colour."""

from wsi_engine.stain.check import looks_like_he, other_stain
from wsi_engine.stain.fit import fit_stain, make_targets
from wsi_engine.stain.spec import StainSpec, StainTargets
from wsi_engine.stain.transform import StainFit

__all__ = ["StainFit", "StainSpec", "StainTargets", "fit_stain", "looks_like_he", "make_targets", "other_stain"]
