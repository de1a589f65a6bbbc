"""Model folders and their cards."""

from wsi_engine.model.card import Card, NetworkSpec, RegionLimits
from wsi_engine.model.folder import CARD_FILE, GRAPH_FILE, Model, bundled_names, load_model

__all__ = ["CARD_FILE", "GRAPH_FILE", "Card", "Model", "NetworkSpec", "RegionLimits", "bundled_names", "load_model"]
