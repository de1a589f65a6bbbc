"""Encoders by name: finding one, converting it to a model folder of the kind `features`, and caching that."""
