"""Normalization through a table of 256 entries a channel."""
