"""Which samples are worth comparing, found without looking at every pair.

Stored hashes sort the samples into groups, and most are left alone. Within a group, which may hold thousands
of shirts or slides, sketches of the pixels give each sample a few candidates.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

# Hashes are near when any of three parts is, since much of a hash can be noise: half or more in a symmetric
# picture, and all but the lowest frequencies in a blurred one. Mirroring inverts the first and third word.
_MAX_BITS = 28  # of the second and fourth word
_MAX_SYMMETRIC_BITS = 8  # of the fourth, which turning the picture upside down leaves alone too
_MAX_LOW_BITS = 10  # of 64
_MAX_COARSE_BITS, _MAX_WHOLE_BITS = 9, 90  # of 32 and 256, where only the nearest are taken
_LOW = np.frombuffer(bytes([0xF0] * 4 + [0] * 4), np.uint64)
_ROUNDS = 96
_KEY_BITS = 24
_FEWEST_KEY_BITS = 14
_NEIGHBOURS = 8  # so that a million black clips cost no more than a million others

_CANDIDATES = 8
_LEAF = 1024  # sketches that are all compared with each other
_TREES = 4
_MAX_SKETCH_DISTANCE = 0.7


class Looks(NamedTuple):
    """Two stretches of a still scene hash alike, so duration counts too."""

    hashes: np.ndarray  # uint64 [N, 4]
    duration: np.ndarray

    @classmethod
    def of(cls, digests: bytes | bytearray, durations: Any) -> "Looks":
        """From the bytes of one `phash` after another."""
        return cls(np.frombuffer(digests, np.uint64).reshape(-1, 4), np.asarray(durations))

    def take(self, places: np.ndarray) -> "Looks":
        return Looks(*(column[places] for column in self))

    def distance(self, other: "Looks") -> np.ndarray:
        return _bits(self.hashes ^ other.hashes, 128)

    def match(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        unlike = self.hashes.take(a, axis=0) ^ self.hashes.take(b, axis=0)
        _, second, _, fourth = np.bitwise_count(unlike).T
        near = (second + fourth <= _MAX_BITS) | (fourth <= _MAX_SYMMETRIC_BITS)
        near |= _bits(unlike & _LOW, 32) <= _MAX_LOW_BITS
        near[near] = _equally_long(self.duration[a[near]], self.duration[b[near]])
        return near

    def coarse(self) -> np.ndarray:
        """The 32 bits of each hash that a copy changes least."""
        return (self.hashes[:, 1] & _LOW | (self.hashes[:, 3] & _LOW) >> 4).astype(np.uint32)

    def nearest(self, one: "Looks", coarse: np.ndarray) -> np.ndarray:
        """The places of the few that are worth comparing with one other. `coarse` is their own."""
        places = np.flatnonzero(np.bitwise_count(coarse ^ one.coarse()) <= _MAX_COARSE_BITS)
        places = places[_equally_long(self.duration[places], one.duration)]
        apart = self.take(places).distance(one)
        best = np.argsort(apart, kind="stable")[:_CANDIDATES]
        return places[best[apart[best] <= _MAX_WHOLE_BITS]]


def groups(looks: Looks) -> Iterator[np.ndarray]:
    """The rising places of each two or more samples that a chain of near hashes joins.

    Each round sorts the samples by a random few of their bits, and compares neighbours.
    """
    order = np.lexsort((looks.hashes[:, 3], looks.duration))
    looks, roots = looks.take(order), np.arange(len(order))
    for keys, samples in _rounds(looks):
        at = np.flatnonzero(keys[1:] == keys[:-1])
        for gap in range(1, _NEIGHBOURS + 1):
            at = at[at + gap < len(order)]
            if not len(at := at[keys[at + gap] == keys[at]]):
                break
            a, b = samples[at], samples[at + gap]
            apart = roots[a] != roots[b]
            a, b = a[apart], b[apart]
            alike = looks.match(a, b)
            roots = _join(roots, a[alike], b[alike])
    roots = roots[np.argsort(order)]
    joined = np.flatnonzero(np.bincount(roots)[roots] > 1)
    joined = joined[np.argsort(roots[joined], kind="stable")]
    starts = np.flatnonzero(np.diff(roots[joined], prepend=-1, append=-1)).tolist()
    return (joined[start:end] for start, end in pairwise(starts))


def candidates(sketches: np.ndarray, duration: np.ndarray, firsts: int | None = None) -> np.ndarray:
    """For each sample the nearest few before it, nearest first, and then -1.

    With `firsts`, they are all among that many first samples, which themselves get none.
    """
    found = np.full((len(sketches), _CANDIDATES), -1, np.int32)
    distances = np.full(found.shape, np.inf, np.float32)
    random = np.random.default_rng(0)
    for _ in range(_TREES if len(sketches) > _LEAF else 1):
        for leaf in _leaves(sketches[:, 0], random):
            ours, theirs = (leaf, leaf) if firsts is None else (leaf[leaf >= firsts], leaf[leaf < firsts])
            apart = _distances(sketches[ours].astype(np.float32), sketches[theirs].astype(np.float32))
            ruled_out = (ours[:, None] <= theirs) | (apart > _MAX_SKETCH_DISTANCE)
            if duration[leaf].any():
                ruled_out |= ~_equally_long(duration[ours, None], duration[theirs])
            known = found[ours]
            rows, ranks = np.nonzero(np.isin(known, theirs))
            ruled_out[rows, theirs.searchsorted(known[rows, ranks])] = True
            apart[ruled_out] = np.inf
            apart = np.hstack([distances[ours], apart])
            named = np.hstack([known, np.broadcast_to(theirs.astype(np.int32), ruled_out.shape)])
            for rank in range(_CANDIDATES):
                best = np.arange(len(ours)), apart.argmin(axis=1)
                distances[ours, rank] = apart[best]
                found[ours, rank] = np.where(apart[best] < np.inf, named[best], -1)
                apart[best] = np.inf
    return found


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Squared, with each picture mirrored where that brings it nearer."""
    products = a[:, 0] @ b[:, 0].T + abs(a[:, 1] @ b[:, 1].T)
    return (a**2).sum(axis=(1, 2))[:, None] + (b**2).sum(axis=(1, 2)) - 2 * products


def _leaves(points: np.ndarray, random: np.random.Generator) -> Iterator[np.ndarray]:
    """Rising places of points that lie together, from halving them along the line between two of them.

    The first of each part goes into both halves, so thousands of equal points still all meet their first.
    """
    parts = [(np.empty(0, int), np.arange(len(points)))]
    while parts:
        above, places = parts.pop()
        if len(places) <= _LEAF:
            yield np.concatenate([above, places])
            continue
        above, places = np.append(above, places[0]), places[1:]
        line = np.subtract(*points[random.choice(places, 2)], dtype=np.float32)
        along = np.concatenate([points[some] @ line for some in np.array_split(places, len(places) // _LEAF)])
        cut = int(len(places) * random.uniform(0.35, 0.65))  # The next tree should part other neighbours.
        parts += [(above, np.sort(half)) for half in np.split(places[np.argpartition(along, cut)], [cut])]


def _bits(unlike: np.ndarray, sided: int) -> np.ndarray:
    """How many are set, with a picture mirrored where that makes them fewer. That inverts `sided` of them."""
    first, second, third, fourth = np.bitwise_count(unlike).astype(np.int16).T
    return second + fourth + np.minimum(first + third, sided - first - third)


def _equally_long(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return abs(a - b) <= 0.15 + 0.02 * np.minimum(a, b)


def _rounds(looks: Looks) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rising keys, and the samples that have them. Those with one key stay in their order."""
    both = np.ascontiguousarray(looks.hashes.view(np.uint8).T[np.r_[8:16, 24:32]])
    parts = both, both[8:], both[:4] & 0xF0 | both[8:12] >> 4
    places, random = np.arange(len(looks.hashes), dtype=np.uint64), np.random.default_rng(0)
    # A shorter key brings more copies together, and this one gives a sample about one neighbour by chance.
    mask = 2 ** max(len(places).bit_length(), _FEWEST_KEY_BITS) - 1
    for turn in range(_ROUNDS):
        keys = _keys(parts[turn % 3], random) & mask
        ranked = np.sort(keys.astype(np.uint64) << 32 | places)
        yield ranked >> 32, (ranked & 0xFFFFFFFF).view(np.int64)


def _keys(columns: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Eight bits make a byte when each is taken, where it stands, from another column."""
    picks = np.argsort(random.random((8, len(columns))), axis=1)
    keys = np.zeros((columns.shape[1], 4), np.uint8)
    for byte in range(_KEY_BITS // 8):
        keys[:, byte] = sum(columns[picks[bit, byte]] & np.uint8(1 << bit) for bit in range(8))
    return keys.view("<u4")[:, 0]


def _join(roots: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Union-find on whole arrays: every sample ends up pointing at the root of its group."""
    while (apart := roots[a] != roots[b]).any():
        a, b = roots[a[apart]], roots[b[apart]]
        np.minimum.at(roots, np.maximum(a, b), np.minimum(a, b))
        while not np.array_equal(above := roots[roots], roots):
            roots = above
    return roots
