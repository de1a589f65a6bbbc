"""Measuring a model on labelled images by running the engine, and reporting the result."""
