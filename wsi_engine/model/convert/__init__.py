"""Making model folders: import, export from PyTorch, and 8-bit quantisation."""
