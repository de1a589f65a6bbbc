"""Making a model folder from a model that was trained elsewhere. PyTorch is imported only for its own formats."""
