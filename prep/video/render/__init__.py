"""A decoded picture to upright RGB at its final size."""
