"""How the positions of an epoch are divided into steps, and each step among the ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import index

import numpy as np

from prep.errors import UsageError
from prep.loader.distinct import Distinct, Sizes
from prep.loader.mixture import Draws, Mixture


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


@dataclass(frozen=True)
class Order:
    """One rank's steps through an epoch. A position counts the samples that all ranks have taken."""

    mixture: Mixture
    batch_size: int
    rank: int
    world_size: int
    evaluate: bool
    seed: int = 0
    epoch: int = 0
    distinct: Distinct | None = None
    sizes: Sizes = ()  # With `distinct`, the global batches of a resumed epoch.

    def __post_init__(self) -> None:
        if len(self.mixture) < (1 if self.evaluate else self.batch_size * self.world_size):
            raise UsageError(
                f"the dataset has {len(self.mixture)} samples, fewer than one step takes (batch_size "
                f"{self.batch_size} on {self.world_size} ranks): lower batch_size, or pass evaluate=True"
            )

    def steps(self) -> int:
        whole, rest = divmod(self.positions(), self.batch_size * self.world_size)
        return whole + (self.evaluate and rest > 0)

    def positions(self) -> int:
        if self.distinct is None:
            return len(self.mixture)
        if len(self.sizes) > 1:
            return len(self._rearranged)
        return self.distinct.length(self.seed, self._sizes[0][1])

    def batches(self, position: int = 0) -> Iterator[tuple[Draws, int]]:
        """From `position` on, this rank's samples for each step, with the position after that step."""
        while taken := self._step_size(self.positions() - position):
            own = share(position, position + taken, self.rank, self.world_size)
            positions = np.arange(own.start, own.stop)
            position += taken
            if self.evaluate:
                yield self.mixture.in_order(positions), position
            else:
                positions = self._rearranged[positions] if self.distinct else positions
                yield self.mixture.shuffled(positions, self.seed, self.epoch), position

    def is_over(self, position: int) -> bool:
        return not self._step_size(self.positions() - position)

    @property
    def _sizes(self) -> Sizes:
        return self.sizes or ((0, self.batch_size * self.world_size),)

    @cached_property
    def _rearranged(self) -> np.ndarray:
        assert self.distinct is not None
        return self.distinct.positions(self.seed, self.epoch, self._sizes)

    def _step_size(self, left: int) -> int:
        full = self.batch_size * self.world_size
        if not self.evaluate:
            return full if left >= full else 0
        if 0 < left - full < self.world_size and self.batch_size > 1:
            # Few models take an empty batch, so this leaves a sample for each rank to take in the last step.
            return left - self.world_size
        return min(left, full)
