"""Checks that a file is whole, and that its parts agree."""
