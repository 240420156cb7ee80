"""Random numbers and permutations that are pure functions of seed and epoch.

They come from a hash of counters, not from a generator, so nothing has to be stored, replayed or built in
proportion to the dataset, and no new NumPy release can change an order.
"""

from hashlib import blake2b
from math import isqrt

import numpy as np

_ROUNDS = 8
AT_ONCE = 1 << 15  # Arrays of this many numbers stay in the processor's cache.


def hashed(values: np.ndarray, seed: int, epoch: int, purpose: str, count: int) -> np.ndarray:
    """`count` independent random uint64 for each of `values`, in a new last axis."""
    return _mix(_mix(values.astype(np.uint64)[..., None]) + _keys(seed, epoch, purpose, count))


def shuffled(positions: np.ndarray, size: int, seed: int, epoch: int, dataset: int = 0) -> np.ndarray:
    """What a random permutation of `range(size)` holds at `positions`. Each dataset of a mixture has its own.

    A Feistel network permutes the smallest square that holds `size`. A value that lands beyond `size` goes
    through again, which keeps the mapping one to one.
    """
    side = np.uint64(isqrt(size - 1) + 1)
    keys = _keys(seed, epoch, f"order {dataset}" if dataset else "order", _ROUNDS)
    values = positions.astype(np.uint64)
    pending = np.ones(len(values), bool)
    while pending.any():
        left, right = np.divmod(values[pending], side)
        for key in keys:
            left, right = right, (left + _mix(right + key) % side) % side
        values[pending] = left * side + right
        pending = values >= size
    return values.astype(np.int64)


def permutation(size: int, seed: int, epoch: int, purpose: str) -> np.ndarray:
    """All of a random permutation at once, which is much quicker than `shuffled` for every position."""
    keys, key = np.arange(size, dtype=np.uint64), _keys(seed, epoch, purpose, 1)
    for first in range(0, size, AT_ONCE):
        part = keys[first : first + AT_ONCE]
        part |= _mix(_mix(part) + key) << 32
    keys.sort()
    return keys.astype(np.uint32)


def _keys(seed: int, epoch: int, purpose: str, count: int) -> np.ndarray:
    digest = blake2b(f"{seed} {epoch} {purpose}".encode(), digest_size=8).digest()
    return _mix(np.frombuffer(digest, "<u8") + np.arange(count, dtype=np.uint64))


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function: each input bit flips about half of the output bits."""
    values = (values ^ values >> 30) * 0xBF58476D1CE4E5B9
    values = (values ^ values >> 27) * 0x94D049BB133111EB
    return values ^ values >> 31
