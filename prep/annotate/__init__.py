"""Models that write columns beside the shards."""
