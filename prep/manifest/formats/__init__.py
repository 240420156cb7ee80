"""Files of rows as tables."""
