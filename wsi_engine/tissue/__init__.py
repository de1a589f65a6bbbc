"""Where the tissue is, found on a small overview of the slide, and which of it cannot be judged."""

from wsi_engine.tissue.artefacts import set_artefacts_aside
from wsi_engine.tissue.brightfield import brightfield_problem
from wsi_engine.tissue.mask import MASK_MPP, Tissue, find_tissue

__all__ = ["MASK_MPP", "Tissue", "brightfield_problem", "find_tissue", "set_artefacts_aside"]
