"""What Matroska's headers say and its demuxer does not: its size, its damage, and frame counts.

The format has no table of frames. Counting block headers is ten times as fast as demuxing.
"""

import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from math import inf
from typing import IO

import numpy as np

MAGIC = b"\x1a\x45\xdf\xa3"
_SEGMENT, _CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
_TRACKS = b"\x16\x54\xae\x6b"
_BLOCK_GROUP, _BLOCK = 0xA0, 0xA1
TIME, SIMPLE_BLOCK, CHECKSUM = 0xE7, 0xA3, 0xBF
LACED_OR_INVISIBLE = 0x0E
# Durations, positions, references, additions, padding and checksums
_BESIDE_BLOCKS = frozenset({0xA7, 0xAB, 0x9B, 0xFA, 0xFB, 0xA4, 0xEC, CHECKSUM})
_BESIDE_BLOCKS_LONG = (b"\x58\x54", b"\x75\xa1", b"\x75\xa2")
# A cluster's other elements: its time, position, the last one's size, silent tracks, padding and a checksum
_IN_CLUSTER = frozenset({TIME, 0xA7, 0xAB, 0x5854, 0xEC, CHECKSUM})
# The header, seek head, information, tracks, cues, attachments, chapters, tags, padding and a checksum
_OUTSIDE_CLUSTERS = (
    MAGIC, b"\x11\x4d\x9b\x74", b"\x15\x49\xa9\x66", _TRACKS, b"\x1c\x53\xbb\x6b", b"\x19\x41\xa4\x69",
    b"\x10\x43\xa7\x70", b"\x12\x54\xc3\x67", b"\xec", b"\xbf",
)  # fmt: skip
TRACK, VIDEO, _TRACK_NUMBER = 0xAE, 0xE0, 0xD7
_LACED = 0x06
_LARGEST_CLUSTER = 64 << 20
_FEWEST = 16  # with fewer clusters than this, a step takes longer than reading each of them would
# By a size's first byte, how many bytes it has. One longer than the format allows leads out of the cluster.
_WIDTHS = np.array([9 - first.bit_length() for first in range(256)])
_SHIFTS = np.maximum(64 - 8 * _WIDTHS, 0)
_MASKS = (1 << 7 * np.minimum(_WIDTHS, 8)) - 1

# Whether a packet gives a picture, from its first and last bytes. None for codecs whose packets all do.
Shown = Callable[[bytes], bool] | None


def declared_size(head: bytes) -> int:
    """The bytes that a file with this beginning should have, or 0 if it does not say."""
    at = head.find(_SEGMENT) + 4
    if not head.startswith(MAGIC) or not 4 < at < len(head):
        return 0
    size, start = _number(head, at)
    return 0 if size == (1 << 7 * (start - at)) - 1 else start + size  # all ones: a live recording


def tracks(file: IO[bytes]) -> bytes:
    """The content of the element that describes the tracks, which comes before the first cluster."""
    file.seek(at := 0)
    while (head := file.read(12)) and not head.startswith(_CLUSTER):
        size, start = _size(head, 9 - head[0].bit_length())
        if size > _LARGEST_CLUSTER and not head.startswith(_SEGMENT):
            break
        if head.startswith(_TRACKS):
            file.seek(at + start)
            return file.read(size)
        at = file.seek(at + start + (0 if head.startswith(_SEGMENT) else size))
    return b""


def children(content: bytes) -> Iterator[tuple[int, bytes]]:
    """The id and content of each element inside another."""
    at = 0
    while at < len(content):
        after_id = _size(content, at)[1]
        size, start = _size(content, after_id)
        if start + size > len(content):
            raise ValueError
        yield int.from_bytes(content[at:after_id]), content[start : start + size]
        at = start + size


def losses(file: IO[bytes], until: float) -> list[tuple[int, float]]:
    """The stretches of time, in the file's own ticks, whose clusters the demuxer cannot read in full.

    The search stops at a cluster that does not state its size, as in a live recording, or that is cut short.
    """
    try:
        entries = (dict(children(entry)) for kind, entry in children(tracks(file)) if kind == TRACK)
        is_video = {int.from_bytes(entry[_TRACK_NUMBER]): VIDEO in entry for entry in entries}
    except (LookupError, ValueError):
        return []
    found: list[tuple[int, float]] = []
    at, time, lost, end = 0, 0, False, file.seek(0, os.SEEK_END)
    while at < end and time <= until:
        file.seek(at)
        head = file.read(12)
        try:
            size, start = _size(head, _size(head, 0)[1])
            if head.startswith(_SEGMENT):
                size = 0
            elif head.startswith(_CLUSTER):
                if size == (1 << 7 * (start - 4)) - 1 or size > _LARGEST_CLUSTER:
                    break
                file.seek(at + start)
                before, time = time, _checked_time(file.read(size), size, is_video)
                if lost and time > before:
                    found.append((before, time))
                lost = lost and time <= before
            elif not head.startswith(_OUTSIDE_CLUSTERS) or at + start + size > end:
                raise ValueError
            at += start + size
        except (IndexError, ValueError, EOFError) as error:
            at = _next_cluster(file, at + 1)
            # Padding after the last cluster, or the end of a cut file, costs no frame that could be read.
            lost = lost or at < end or (head.startswith(_CLUSTER) and not isinstance(error, EOFError))
    return [*found, (time, inf)] if lost else found


def _checked_time(cluster: bytes, size: int, is_video: dict[int, bool]) -> int:
    """The time of a cluster that is well formed."""
    if len(cluster) < size:
        raise EOFError
    time = None
    for kind, content in children(cluster):
        if kind == TIME:
            time = int.from_bytes(content)
        elif kind in (SIMPLE_BLOCK, _BLOCK_GROUP):
            block = content if kind == SIMPLE_BLOCK else dict(children(content)).get(_BLOCK, b"")
            track, at = _size(block, 0)
            # Only small frames such as audio's are laced into one block, so on video that flag is damage.
            if track not in is_video or (is_video[track] and block[at + 2] & _LACED):
                raise ValueError
        elif kind not in _IN_CLUSTER:
            raise ValueError
    if time is None:
        raise ValueError
    return time


def _next_cluster(file: IO[bytes], at: int) -> int:
    """Where the next cluster starts, or the file ends."""
    file.seek(at)
    while len(data := file.read(1 << 16)) >= len(_CLUSTER):
        if _CLUSTER in data:
            return at + data.index(_CLUSTER)
        at = file.seek(at + len(data) - len(_CLUSTER) + 1)
    return file.seek(0, os.SEEK_END)


def frames_before(file: IO[bytes], position: int, tracks: int, shown: Shown) -> int | None:
    """The frames before the block whose data starts at `position`, on that block's track.

    `shown` is for codecs with packets that give no picture. None means that something is unusual or damaged,
    and that the demuxer must count.
    """
    try:
        file.seek(position)
        track, count, latest = file.read(1)[0], 0, 0
        for batch in _clusters_until(file, position):
            plain = count_plain(file, batch[:-1], track, tracks, shown)
            for number, (start, end) in enumerate(batch):
                if number in plain:
                    frames, time = plain[number]
                else:
                    file.seek(start)
                    frames, time = _count(file.read(end - start), position - start, track, tracks, shown)
                if time < latest:  # the clock restarts
                    return None
                count, latest = count + frames, time
    except (IndexError, ValueError):
        return None
    return count


def _clusters_until(file: IO[bytes], position: int) -> Iterator[list[tuple[int, int]]]:
    """Where each cluster's content starts and ends, up to the one that holds `position`, in batches."""
    batch: list[tuple[int, int]] = []
    at = 0
    while at < position:
        file.seek(at)
        head = file.read(12)
        size, start = _size(head, 9 - head[0].bit_length())
        at += start
        if head.startswith(_SEGMENT):
            if batch:  # files joined end to end
                raise ValueError
            continue
        if head.startswith(_CLUSTER):
            if size > _LARGEST_CLUSTER:
                raise ValueError
            if batch and at + size - batch[0][0] > _LARGEST_CLUSTER:
                yield batch
                batch = []
            batch.append((at, at + size))
            if at + size > position:
                yield batch
                return
        at += size
    raise ValueError


def _count(cluster: bytes, stop: int, track: int, tracks: int, shown: Shown) -> tuple[int, int]:
    """The cluster's frames before `stop`, and its time."""
    at, count, time, group_end = 0, 0, -1, 0
    end = len(cluster)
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
        if kind in (SIMPLE_BLOCK, _BLOCK):
            if at == stop:
                return count, time
            if (kind == _BLOCK) != (at < group_end):  # the demuxer would skip a block in the wrong place
                raise ValueError
            if not 0 < cluster[at] - 0x80 <= tracks:  # the demuxer would drop the rest of the cluster
                raise ValueError
            if cluster[at] == track:
                if size <= 4 or cluster[at + 3] & LACED_OR_INVISIBLE:
                    raise ValueError
                count += shown is None or shown(bytes((cluster[at + 4], cluster[at + size - 1])))
        elif kind == _BLOCK_GROUP:
            group_end = at + size
            continue
        elif kind == TIME:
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


def count_plain(
    file: IO[bytes], clusters: Sequence[tuple[int, int]], track: int, tracks: int, shown: Shown
) -> dict[int, tuple[int, int]]:
    """The frames and time of plain clusters, by their place in `clusters`, which gives each start and end.

    Nearly all files consist of such clusters, and NumPy takes one step in all of them at once.
    """
    if len(clusters) < _FEWEST:
        return {}
    offset = clusters[0][0] - clusters[0][0] % mmap.ALLOCATIONGRANULARITY
    starts, ends = np.array(clusters).T - offset
    try:
        # Mapping touches only the blocks' headers, where reading would copy the whole video.
        mapped = mmap.mmap(file.fileno(), int(ends[-1]) + 16, access=mmap.ACCESS_READ, offset=offset)
    except (OSError, ValueError):  # it is not a local file, or it ends here
        return {}
    data = np.frombuffer(mapped, np.uint8)
    words = np.ndarray((len(data) - 7,), ">i8", mapped, strides=(1,))  # the eight bytes from each place on

    steps, owner, at, end = [], np.arange(len(starts)), starts, ends
    while len(at) >= _FEWEST:
        first = data[at + 1]
        content = at + 1 + _WIDTHS[first]
        after = content + (words[at + 1] >> _SHIFTS[first] & _MASKS[first])
        steps.append((owner, at, content, after))
        going = after < end
        owner, at, end = owner[going], after[going], end[going]
    unfinished = owner
    owner, at, content, after = map(np.concatenate, zip(*steps, strict=True))

    kind, size = data[at], after - content
    is_time, is_block = (kind == TIME) & (size > 0) & (size < 8), (kind == SIMPLE_BLOCK) & (size > 4)
    is_block &= (data[content] > 0x80) & (data[content] <= 0x80 + min(tracks, 127))
    is_frame = is_block & (data[content] == track)
    plain = (is_time | is_block | (kind == CHECKSUM)) & (data[at + 1] > 0) & (after <= ends[owner])
    plain &= ~is_frame | (data[content + 3] & LACED_OR_INVISIBLE == 0)
    is_frame &= plain
    if shown:
        pairs = data[content[is_frame] + 4].astype(np.uint16) << 8 | data[after[is_frame] - 1]
        distinct, which = np.unique(pairs, return_inverse=True)
        is_frame[is_frame] = np.array([shown(pair.to_bytes(2)) for pair in distinct.tolist()], bool)[which]

    counts = np.bincount(owner[is_frame], minlength=len(starts)).tolist()
    times = words[content[is_time]].astype(np.uint64) >> (64 - 8 * size[is_time]).astype(np.uint64)
    others = {*owner[~plain].tolist(), *unfinished.tolist()}
    timed = zip(owner[is_time].tolist(), times.tolist(), strict=True)
    return {cluster: (counts[cluster], time) for cluster, time in timed if cluster not in others}
