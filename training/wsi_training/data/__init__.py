"""Labelled examples: reading, splitting, sampling and augmenting them."""
