"""What Matroska's headers say and its demuxer does not: the file's size, and the frames before a block.

The format has no table of frames. Counting block headers is ten times as fast as demuxing.
"""

from collections.abc import Callable
from typing import IO

MAGIC = b"\x1a\x45\xdf\xa3"
_SEGMENT, _CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
_TIME, _SIMPLE_BLOCK, _BLOCK_GROUP, _BLOCK = 0xE7, 0xA3, 0xA0, 0xA1
# Durations, positions, references, additions, padding and checksums
_BESIDE_BLOCKS = frozenset({0xA7, 0xAB, 0x9B, 0xFA, 0xFB, 0xA4, 0xEC, 0xBF})
_BESIDE_BLOCKS_LONG = (b"\x58\x54", b"\x75\xa1", b"\x75\xa2")
_LACED_OR_INVISIBLE = 0x0E
_LARGEST_CLUSTER = 64 << 20


Shown = Callable[[memoryview], bool] | None


def declared_size(head: bytes) -> int:
    """The bytes that a file with this beginning should have, or 0 if it does not say."""
    at = head.find(_SEGMENT) + 4
    if not head.startswith(MAGIC) or not 4 < at < len(head):
        return 0
    size, start = _number(head, at)
    return 0 if size == (1 << 7 * (start - at)) - 1 else start + size  # all ones: a live recording


def frames_before(file: IO[bytes], position: int, tracks: int, shown: Shown) -> int | None:
    """The frames before the block whose data starts at `position`, on that block's track.

    `shown` is for codecs with packets that give no picture. None means that something is unusual or damaged,
    and that the demuxer must count.
    """
    try:
        file.seek(position)
        track, at, count, latest = file.read(1)[0], 0, 0, 0
        while at < position:
            file.seek(at)
            head = file.read(12)
            size, start = _size(head, 9 - head[0].bit_length())
            at += start
            if head.startswith(_SEGMENT):
                if count:  # files joined end to end
                    return None
                continue
            if head.startswith(_CLUSTER):
                if size > _LARGEST_CLUSTER:
                    return None
                file.seek(at)
                frames, time = _count(file.read(size), position - at, track, tracks, shown)
                if time < latest:  # the clock restarts
                    return None
                count, latest = count + frames, time
                if at + size > position:
                    return count
            at += size
    except (IndexError, ValueError):
        pass
    return None


def _count(cluster: bytes, stop: int, track: int, tracks: int, shown: Shown) -> tuple[int, int]:
    """The cluster's frames before `stop`, and its time."""
    at, count, time = 0, 0, -1
    view, end = memoryview(cluster), len(cluster)
    while at < end:
        kind, first = cluster[at], cluster[at + 1]
        if kind < 0x80:
            if not cluster.startswith(_BESIDE_BLOCKS_LONG, at):
                raise ValueError
            at = sum(_size(cluster, at + 2))
            continue
        if first >> 6 == 1:  # most sizes take two bytes
            size, at = (first & 0x3F) << 8 | cluster[at + 2], at + 3
        else:
            size, at = _size(cluster, at + 1)
        if kind in (_SIMPLE_BLOCK, _BLOCK):
            if at == stop:
                return count, time
            if not 0 < cluster[at] - 0x80 <= tracks:  # the demuxer would drop the rest of the cluster
                raise ValueError
            if cluster[at] == track:
                if size <= 4 or cluster[at + 3] & _LACED_OR_INVISIBLE:
                    raise ValueError
                count += shown is None or shown(view[at + 4 : at + size])
        elif kind == _BLOCK_GROUP:
            continue
        elif kind == _TIME:
            time = int.from_bytes(cluster[at : at + size])
        elif kind not in _BESIDE_BLOCKS:
            raise ValueError
        at += size
    if at != end or stop < end:
        raise ValueError
    return count, time


def _size(data: bytes, at: int) -> tuple[int, int]:
    if not data[at]:  # longer than the format allows
        raise ValueError
    return _number(data, at)


def _number(data: bytes, at: int) -> tuple[int, int]:
    """The number that starts at `at`, whose leading zeros say how long it is, and where it ends."""
    width = 9 - data[at].bit_length()
    return int.from_bytes(data[at : at + width]) & (1 << 7 * width) - 1, at + width
