"""An archive that `split` has cut into pieces, such as `Set_partaa` and `Set_partab`, or `set.zip.001`."""

import errno
import io
import os
import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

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


class Joined(io.BufferedIOBase):
    """The pieces as one file that can seek. Each read is a request."""

    def __init__(self, first: str) -> None:
        self._pieces, self._position = list(pieces(first)), 0
        *self._starts, self.size = accumulate(map(_size_of, self._pieces), initial=0)
        self.failure: OSError | None = None

    def place(self, offset: int) -> tuple[str, int]:
        """The piece that has this byte, and the byte's offset in it."""
        at = bisect_right(self._starts, offset) - 1
        return self._pieces[at], offset - self._starts[at]

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if (position := offset + (0, self._position, self.size)[whence]) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def read(self, size: int | None = -1, /) -> bytes:
        left = self.size - self._position
        size = left if size is None or size < 0 else min(size, left)
        try:
            data = read_across(*self.place(self._position), size) if size > 0 else b""
        except OSError as error:
            self.failure = error
            raise
        self._position += len(data)
        return data


def _size_of(location: str) -> int:
    with Store(location).open("") as file:
        return file.seek(0, os.SEEK_END)


def _after(location: str) -> str | None:
    if not (split := split_piece(location)):
        return None
    start, counter = split
    if counter.isdigit():
        return f"{start}{int(counter) + 1:0{len(counter)}d}"
    high, low = map(ord, counter)
    return start + (chr(high + 1) + "a" if counter[1] == "z" else chr(high) + chr(low + 1))
