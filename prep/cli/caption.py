"""`prep caption`."""

from prep.cli.annotating import caption

__all__ = ["caption"]
