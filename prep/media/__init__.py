"""Where bytes are, and how to get them."""
