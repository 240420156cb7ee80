"""Models, functions and tables that write columns beside the shards, and the questions that models answer."""
