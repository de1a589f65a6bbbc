"""Prefect flows over the engine (`wsi_flows.flows`), and a watcher that hands new scans to them."""

import os

# Prefect reports to its makers over the network unless this is set before it is first imported.
os.environ.setdefault("DO_NOT_TRACK", "1")
