"""The SEI messages of H.264 and HEVC that matter here: recovery points and display orientation."""

from collections.abc import Iterator
from typing import NamedTuple

RECOVERY_POINT, DISPLAY_ORIENTATION = 6, 47

Matrix = tuple[int, int, int, int]  # a stored point (x, y) is shown at (a x + c y, b x + d y)
AS_STORED = 1, 0, 0, 1


class Orientation(NamedTuple):
    matrix: Matrix = AS_STORED
    lasts: bool = True  # it also holds for the pictures that are shown after its own


def messages(payload: bytes | memoryview) -> Iterator[tuple[int, bytes]]:
    """The type and content of each message, from what follows the header of an SEI unit."""
    data, at = bytes(payload).replace(b"\0\0\3", b"\0\0"), 0
    while at + 2 < len(data):
        kind, at = _number(data, at)
        size, at = _number(data, at)
        if content := data[at : at + size]:
            yield kind, content
        at += size


def _number(data: bytes, at: int) -> tuple[int, int]:
    """A number that is written as a sum of bytes, all but the last of them 255, and where it ends."""
    end = at
    while end < len(data) and data[end] == 255:
        end += 1
    return sum(data[at : end + 1]), end + 1


def orientation(content: bytes) -> Orientation:
    """The picture is flipped, then turned anticlockwise. We round the angle to a quarter turn."""
    bits = int.from_bytes(content[:3].ljust(3, b"\0"))
    if bits >> 23:  # it cancels the last message
        return Orientation()
    a, b, c, d = -1 if bits >> 22 & 1 else 1, 0, 0, -1 if bits >> 21 & 1 else 1
    for _ in range(round((bits >> 5 & 0xFFFF) / 0x4000)):
        a, b, c, d = b, -a, d, -c
    return Orientation((a, b, c, d), bool(bits >> 4 & 1))


class Turns:
    """Follows a stream's orientation from picture to picture, in showing order.

    FFmpeg does not: it turns only the H.264 picture that carries a message, and for HEVC it keeps the last
    message that it decoded, even after a seek backwards.
    """

    def __init__(self, codec: str) -> None:
        # None leaves the turn to FFmpeg, which is how the container's own rotation gets through.
        self._unturned = AS_STORED if codec == "hevc" else None
        self._lasting = AS_STORED

    def next(self, message: Orientation | None) -> Matrix | None:
        """The turn of the next picture, given the message that it carries."""
        matrix = self._lasting
        if message:
            matrix, self._lasting = message.matrix, message.matrix if message.lasts else AS_STORED
        return self._unturned if matrix == AS_STORED else matrix
