"""Rows to a stored plan, which gives every sample its place in a shard."""
