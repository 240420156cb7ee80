"""`prep embed`."""

from prep.cli.annotating import embed

__all__ = ["embed"]
