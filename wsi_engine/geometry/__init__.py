"""Grids, resampling and outlines: arithmetic, apart from all I/O."""
