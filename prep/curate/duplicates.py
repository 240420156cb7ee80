"""Finding copies among perceptual hashes without comparing every pair.

Each round sorts the samples by a random few of their bits and compares neighbours. Among a million samples,
two hashes that differ in `MAX_DISTANCE` bits meet in some round 94 times in 100, and closer ones more often.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

MAX_DISTANCE = 40  # of 256 bits; unrelated clips differ in about 128
_ROUNDS = 96
_KEY_BITS = 24
_FEWEST_KEY_BITS = 16
_NEIGHBOURS = 16  # so that a million black clips cost no more than a million others
_MAX_BRIGHTNESS_GAP = 0.04


class Looks(NamedTuple):
    """Flat pictures hash alike, as do two stretches of a still scene, so brightness and duration count."""

    hashes: np.ndarray  # uint64 [N, 4]
    brightness: np.ndarray
    duration: np.ndarray

    def take(self, places: np.ndarray) -> "Looks":
        return Looks(*(column[places] for column in self))

    def distance(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        words = np.bitwise_count(self.hashes.take(a, axis=0) ^ self.hashes.take(b, axis=0))
        return sum(words.T, np.zeros(len(words), np.int16))

    def match(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        near = self.distance(a, b) <= MAX_DISTANCE
        a, b = a[near], b[near]
        shorter = np.minimum(self.duration[a], self.duration[b])
        near[near] = (np.abs(self.brightness[a] - self.brightness[b]) <= _MAX_BRIGHTNESS_GAP) & (
            np.abs(self.duration[a] - self.duration[b]) <= 0.15 + 0.02 * shorter
        )
        return near


def find_copies(looks: Looks) -> np.ndarray:
    """For each sample, itself when it is kept, or else the first kept sample that it matches."""
    groups = _linked(looks)
    originals = np.arange(len(groups))
    # The ends of a chain of matches are no copies of each other. So in each group the first sample is kept
    # and takes only those that it matches itself, and the same is done again with the rest.
    left = np.flatnonzero(np.bincount(groups)[groups] > 1)
    left = left[np.argsort(groups[left], kind="stable")]
    while len(left):
        starts = np.flatnonzero(np.diff(groups[left], prepend=-1))
        firsts = left[starts].repeat(np.diff(starts, append=len(left)))
        taken = looks.match(left, firsts) | (left == firsts)
        originals[left[taken]] = firsts[taken]
        left = left[~taken]
    return originals


def find_among(looks: Looks, others: int) -> np.ndarray:
    """For each sample after the first `others`, one of those that it matches, or -1."""
    order = np.lexsort((looks.brightness, looks.duration))
    looks, is_other, found = looks.take(order), order < others, np.full(len(order), -1)
    for keys, samples in _rounds(looks):
        theirs, ours = np.flatnonzero(is_other[samples]), np.flatnonzero((~is_other & (found < 0))[samples])
        following = theirs.searchsorted(ours)
        for side in (-1, 1):
            at, beside = ours, following - (side < 0)
            for _ in range(_NEIGHBOURS):
                going_on = keys[theirs.take(beside, mode="clip")] == keys[at]
                at, beside = at[going_on], beside[going_on]
                a, b = samples[at], samples[theirs.take(beside, mode="clip")]
                alike = looks.match(a, b)
                found[a[alike]] = order[b[alike]]
                at, beside = at[~alike], beside[~alike] + side
                if not len(at):
                    break
    return found[np.argsort(order)][others:]


def _linked(looks: Looks) -> np.ndarray:
    """The same number for all samples that a chain of matches joins."""
    order = np.lexsort((looks.brightness, looks.duration))
    looks, groups = looks.take(order), np.arange(len(order))
    for keys, samples in _rounds(looks):
        at = np.flatnonzero(keys[1:] == keys[:-1])
        for gap in range(1, _NEIGHBOURS + 1):
            at = at[at + gap < len(order)]
            if not len(at := at[keys[at + gap] == keys[at]]):
                break
            a, b = samples[at], samples[at + gap]
            apart = groups[a] != groups[b]
            a, b = a[apart], b[apart]
            alike = looks.match(a, b)
            groups = _join(groups, a[alike], b[alike])
    return groups[np.argsort(order)]


def _rounds(looks: Looks) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rising keys, and the samples that have them. Those with one key stay in their order."""
    columns = np.ascontiguousarray(looks.hashes.view(np.uint8).T)
    places, random = np.arange(len(looks.hashes), dtype=np.uint64), np.random.default_rng(0)
    # A shorter key brings more copies together, and this one gives a sample about one neighbour by chance.
    mask = 2 ** max(len(places).bit_length(), _FEWEST_KEY_BITS) - 1
    for _ in range(_ROUNDS):
        ranked = np.sort((_keys(columns, random) & mask).astype(np.uint64) << 32 | places)
        yield ranked >> 32, (ranked & 0xFFFFFFFF).view(np.int64)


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
