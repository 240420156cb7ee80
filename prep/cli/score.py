"""`prep score`."""

from prep.cli.annotating import score

__all__ = ["score"]
