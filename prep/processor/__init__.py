"""Text and media to model inputs, as the build prepared them."""
