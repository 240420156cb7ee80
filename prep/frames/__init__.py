"""Video tensors that declare what they are, and frame interpolation."""
