"""Many captions as one list of words, so that a batch costs a few calls and none a caption."""

from collections.abc import Iterable
from itertools import repeat

END = b"\xff"  # the word after each caption; no UTF-8 text holds this byte


def join_captions(captions: Iterable[str]) -> bytes:
    """Its `split()` gives the words. Half a surrogate pair, as left by a cut emoji, becomes "?"."""
    return (b" %b " % END).join([*map(str.encode, captions, repeat("utf-8"), repeat("replace")), b""])
