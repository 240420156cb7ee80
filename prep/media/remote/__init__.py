"""File systems for URLs. They are imported only when a URL is met."""
