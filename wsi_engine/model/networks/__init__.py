"""The closed list of networks that a card may name. Importing this package imports PyTorch."""

from wsi_engine.model.networks.base import Network
from wsi_engine.model.networks.loading import build_network, describe, load_network

__all__ = ["Network", "build_network", "describe", "load_network"]
