"""Counting the frames of many Matroska clusters at once, with NumPy taking one step in all of them.

It takes only the plain clusters that nearly all files consist of. `matroska.py` reads the others.
"""

import mmap
from collections.abc import Callable, Sequence
from typing import IO

import numpy as np

TIME, SIMPLE_BLOCK, CHECKSUM = 0xE7, 0xA3, 0xBF
LACED_OR_INVISIBLE = 0x0E
_FEWEST = 16  # with fewer clusters than this, a step takes longer than reading each of them would
# By a size's first byte, how many bytes it has. One longer than the format allows leads out of the cluster.
_WIDTHS = np.array([9 - first.bit_length() for first in range(256)])
_SHIFTS = np.maximum(64 - 8 * _WIDTHS, 0)
_MASKS = (1 << 7 * np.minimum(_WIDTHS, 8)) - 1

# Whether a packet gives a picture, from its first and last bytes. None for codecs whose packets all do.
Shown = Callable[[bytes], bool] | None


def count_plain(
    file: IO[bytes], clusters: Sequence[tuple[int, int]], track: int, tracks: int, shown: Shown
) -> dict[int, tuple[int, int]]:
    """The frames and time of plain clusters, by their place in `clusters`, which gives each start and end."""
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
