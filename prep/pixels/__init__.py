"""Geometry, colour, storage encodings and lookup tables."""
