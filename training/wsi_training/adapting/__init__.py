"""`wsi-engine adapt`: fit a model's last layer to corrections. `run.py` is the place to start reading."""
