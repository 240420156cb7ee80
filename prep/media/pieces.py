"""An archive that `split` has cut into pieces, such as `Set_partaa` and `Set_partab`, or `set.zip.001`."""

import re
from collections.abc import Iterator

from prep.media.store import Store

_PIECE = re.compile(
    r"(.*[\W_]part[._-]?)([a-z]{2})"
    r"|(.*\.(?:zip|tar|tgz|gz|bz2|xz)[._-](?:part[._-]?)?)(?![gx]z$)([a-z]{2}|\d{1,4})"
)


def split_piece(location: str) -> tuple[str, str] | None:
    """What all the pieces' names start with, and this one's counter. None when it is not a piece."""
    match = _PIECE.fullmatch(location)
    return match and (match[1] or match[3], match[2] or match[4])


def pieces(first: str) -> Iterator[str]:
    """`first`, and the pieces that follow it without a gap."""
    piece: str | None = first
    while piece:
        yield piece
        piece = _after(piece)
        if piece and not Store(piece).exists(""):
            return


def read_across(location: str, offset: int, size: int) -> bytes:
    """Bytes that start in this piece. Fewer come back when the last piece ends sooner."""
    data = b""
    for piece in pieces(location):
        data += Store(piece).read_range("", offset, size - len(data))
        if len(data) == size:
            break
        offset = 0
    return data


def _after(location: str) -> str | None:
    if not (split := split_piece(location)):
        return None
    start, counter = split
    if counter.isdigit():
        return f"{start}{int(counter) + 1:0{len(counter)}d}"
    high, low = map(ord, counter)
    return start + (chr(high + 1) + "a" if counter[1] == "z" else chr(high) + chr(low + 1))
