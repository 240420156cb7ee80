"""Finding copies among perceptual hashes without comparing every pair.

Each round sorts the samples by a random few of their bits and compares neighbours. Two hashes that differ in
`MAX_DISTANCE` bits meet in some round 98 times in 100, and in half as many bits all but always.
"""

import numpy as np

MAX_DISTANCE = 30  # of 256 bits; unrelated clips differ in about 128
_ROUNDS = 96
_KEY_BITS = 24
_NEIGHBOURS = 16  # so that a million black clips cost no more than a million others
_MAX_BRIGHTNESS_GAP = 0.04


def find_copies(hashes: np.ndarray, brightness: np.ndarray, duration: np.ndarray) -> np.ndarray:
    """For each sample, the first one that it is a copy of, or itself. `hashes` is uint8 [N, 32].

    Flat pictures hash alike, as do two stretches of a still scene, so brightness and duration must agree too.
    """
    count = len(hashes)
    order = np.lexsort((brightness, duration))
    words = np.ascontiguousarray(hashes[order]).view(np.uint64)
    brightness, duration = brightness[order], duration[order]
    columns = np.ascontiguousarray(words.view(np.uint8).T)
    places, groups = np.arange(count, dtype=np.uint64), np.arange(count)
    random = np.random.default_rng(0)
    for _ in range(_ROUNDS):
        ranked = np.sort(_keys(columns, random).astype(np.uint64) << 32 | places)
        keys, samples = ranked >> 32, (ranked & 0xFFFFFFFF).view(np.int64)
        at = np.flatnonzero(keys[1:] == keys[:-1])
        for gap in range(1, _NEIGHBOURS + 1):
            at = at[at + gap < count]
            at = at[keys[at + gap] == keys[at]]
            a, b = samples[at], samples[at + gap]
            apart = groups[a] != groups[b]
            a, b = a[apart], b[apart]
            near = np.bitwise_count(words[a] ^ words[b]).sum(axis=1) <= MAX_DISTANCE
            a, b = a[near], b[near]
            alike = np.abs(brightness[a] - brightness[b]) <= _MAX_BRIGHTNESS_GAP
            alike &= np.abs(duration[a] - duration[b]) <= 0.15 + 0.02 * duration[a]
            groups = _join(groups, a[alike], b[alike])
    first = np.full(count, count)
    np.minimum.at(first, groups, order)
    return first[groups][np.argsort(order)]


def _keys(columns: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Eight bits make a byte when each is taken, where it stands, from another column."""
    picks = np.argsort(random.random((8, len(columns))), axis=1)
    keys = np.zeros((columns.shape[1], 4), np.uint8)
    for byte in range(_KEY_BITS // 8):
        keys[:, byte] = sum(columns[picks[bit, byte]] & np.uint8(1 << bit) for bit in range(8))
    return keys.view("<u4")[:, 0]


def _join(groups: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Union-find on whole arrays: every sample ends up pointing at the root of its group."""
    while (apart := groups[a] != groups[b]).any():
        a, b = groups[a[apart]], groups[b[apart]]
        np.minimum.at(groups, np.maximum(a, b), np.minimum(a, b))
        while not np.array_equal(above := groups[groups], groups):
            groups = above
    return groups
