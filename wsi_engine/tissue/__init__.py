"""Where the tissue is, found on a small overview of the slide."""

from wsi_engine.tissue.brightfield import brightfield_problem
from wsi_engine.tissue.mask import MASK_MPP, Tissue, find_tissue

__all__ = ["MASK_MPP", "Tissue", "brightfield_problem", "find_tissue"]
