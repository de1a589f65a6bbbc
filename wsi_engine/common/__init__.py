"""Small helpers that know nothing of slides or models."""
