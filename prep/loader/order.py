"""Which samples a rank takes at each step: a pure function of seed, epoch and position.

Randomness here is a hash of counters, not a generator, so nothing has to be stored, replayed or built in
proportion to the dataset, and no new NumPy release can change an order.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from math import isqrt
from operator import index

import numpy as np

from prep.errors import UsageError

_ROUNDS = 8


def hashed(values: np.ndarray, seed: int, epoch: int, purpose: str, count: int) -> np.ndarray:
    """`count` independent random uint64 for each of `values`, in a new last axis."""
    return _mix(_mix(values.astype(np.uint64)[..., None]) + _keys(seed, epoch, purpose, count))


def shuffled(positions: np.ndarray, size: int, seed: int, epoch: int) -> np.ndarray:
    """What a random permutation of `range(size)` holds at `positions`.

    A Feistel network permutes the smallest square that holds `size`. A value that lands beyond `size` goes
    through again, which keeps the mapping one to one.
    """
    side, keys = np.uint64(isqrt(size - 1) + 1), _keys(seed, epoch, "order", _ROUNDS)
    values = positions.astype(np.uint64)
    pending = np.ones(len(values), bool)
    while pending.any():
        left, right = np.divmod(values[pending], side)
        for key in keys:
            left, right = right, (left + _mix(right + key) % side) % side
        values[pending] = left * side + right
        pending = values >= size
    return values.astype(np.int64)


def _keys(seed: int, epoch: int, purpose: str, count: int) -> np.ndarray:
    digest = blake2b(f"{seed} {epoch} {purpose}".encode(), digest_size=8).digest()
    return _mix(np.frombuffer(digest, "<u8") + np.arange(count, dtype=np.uint64))


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function: each input bit flips about half of the output bits."""
    values = (values ^ values >> 30) * 0xBF58476D1CE4E5B9
    values = (values ^ values >> 27) * 0x94D049BB133111EB
    return values ^ values >> 31


def require_integer(name: str, value: int, least: int, most: int | None = None) -> int:
    """`value` as a plain int, which NumPy's integers are not."""
    whole = hasattr(value, "__index__") and not isinstance(value, bool)
    if not whole or value < least or (most is not None and value > most):
        allowed = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise UsageError(f"{name} is {value!r}; it must be a whole number {allowed}")
    return index(value)


def share(start: int, stop: int, part: int, parts: int) -> range:
    """One of `parts` consecutive ranges that cover [start, stop), the longer ones first."""
    length, longer = divmod(stop - start, parts)
    return range(*(start + number * length + min(number, longer) for number in (part, part + 1)))


@dataclass(frozen=True, slots=True)
class Order:
    """One rank's steps through an epoch. A position counts the samples that all ranks have taken."""

    samples: int
    batch_size: int
    rank: int
    world_size: int
    evaluate: bool

    def __post_init__(self) -> None:
        if self.steps() == 0:
            raise UsageError(
                f"the dataset has {self.samples} samples, fewer than one step takes (batch_size "
                f"{self.batch_size} on {self.world_size} ranks): lower batch_size, or pass evaluate=True"
            )

    def steps(self) -> int:
        whole, rest = divmod(self.samples, self.batch_size * self.world_size)
        return whole + (self.evaluate and rest > 0)

    def batches(self, seed: int, epoch: int, position: int) -> Iterator[tuple[np.ndarray, int]]:
        """From `position` on, each step's sample numbers, with the position after that step."""
        while taken := self._step_size(self.samples - position):
            own = share(position, position + taken, self.rank, self.world_size)
            positions = np.arange(own.start, own.stop)
            position += taken
            yield positions if self.evaluate else shuffled(positions, self.samples, seed, epoch), position

    def _step_size(self, left: int) -> int:
        full = self.batch_size * self.world_size
        if not self.evaluate:
            return full if left >= full else 0
        if 0 < left - full < self.world_size and self.batch_size > 1:
            return left - self.world_size  # save a sample for each rank: few models take an empty batch
        return min(left, full)
