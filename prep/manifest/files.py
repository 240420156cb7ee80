"""These have moved to `prep.media.files`."""

from prep.manifest.entries import read_lines
from prep.media.files import open_stored, open_text, read_blocks, reading, suffix

__all__ = ["open_stored", "open_text", "read_blocks", "read_lines", "reading", "suffix"]
