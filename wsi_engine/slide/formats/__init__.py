"""The readers, by file format."""
