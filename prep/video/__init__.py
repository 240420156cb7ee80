"""Choosing frames, and decoding only what they depend on."""
