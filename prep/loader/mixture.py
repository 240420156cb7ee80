"""Which dataset and sample stand at a position: a pure function of seed, epoch and weights."""

from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction
from math import ceil, isfinite
from numbers import Real
from operator import ge
from typing import NamedTuple

import numpy as np

from prep.errors import UsageError
from prep.loader.randomness import hashed, permutation, shuffled

_ONE = 1 << 30  # A weight's fraction is counted in these parts, so that sums are exact on every machine.


class Draws(NamedTuple):
    """What stands at some positions. Each field has one number for each position."""

    datasets: np.ndarray
    samples: np.ndarray  # Each is a sample's number within its own dataset.
    # How often the sample's dataset was used up before. A small dataset comes round several times in an
    # epoch, so this, and not the epoch, is what should seed a sample's augmentation.
    laps: np.ndarray
    copies: np.ndarray  # Each tells apart the times that a weight makes a sample come in one lap.

    @classmethod
    def one(cls, dataset: int, sample: int, lap: int, copy: int = 0) -> "Draws":
        return cls(*np.array([[dataset], [sample], [lap], [copy]]))

    def random(self, seed: int, count: int) -> np.ndarray:
        """`count` numbers below 2**63 for each position. Asking for more leaves the first as they are."""
        numbers, counters = (
            np.empty((len(self.samples), count), np.uint64),
            self.samples + (self.copies << 32),
        )
        for dataset, lap in set(zip(self.datasets.tolist(), self.laps.tolist(), strict=True)):
            own, purpose = (self.datasets == dataset) & (self.laps == lap), f"choices {dataset or ''}"
            numbers[own] = hashed(counters[own], seed, lap, purpose.strip(), count) >> 1
        return numbers


class Lap:
    """The samples that one round through a dataset holds, in numbered slots: here, each sample once."""

    varies = False  # whether another round holds other samples

    def __init__(self, samples: int) -> None:
        self.samples = self.size = self.different = samples  # the last: those that come at all

    def at(self, slots: np.ndarray, seed: int, lap: int) -> tuple[np.ndarray, np.ndarray]:
        """Each slot's sample, and which of its copies that is."""
        return slots, np.zeros_like(slots)

    def before(self, samples: np.ndarray, seed: int, lap: int) -> np.ndarray:
        """For each of these numbers, how many slots hold a sample with a lower one."""
        return samples


class WeightedLap(Lap):
    """Each sample as often as its weight's whole part, and once more with the chance of its fraction.

    Those that come once more are found by laying the fractions end to end in a random order, and stepping
    along them by one. Every round then has the same size, so every epoch has the same number of steps.
    """

    def __init__(self, weights: np.ndarray, dataset: int) -> None:
        whole = weights.astype(np.int64)
        fractions = np.rint((weights - whole) * _ONE).astype(np.int32)
        whole, self.fractions = whole + fractions // _ONE, fractions % _ONE
        self.starts = np.concatenate([[0], whole.cumsum()])
        self._total, self._purpose = int(self.fractions.sum(dtype=np.int64)), f"weights {dataset}"
        self._more = (self._total + _ONE // 2) // _ONE
        self.samples, self.size, self.varies = (
            len(weights),
            int(self.starts[-1]) + self._more,
            self._total > 0,
        )
        self.different, self.rounds_kept = int(np.count_nonzero(weights)), 2
        self._drawn: dict[tuple[int, int], np.ndarray] = {}

    def at(self, slots: np.ndarray, seed: int, lap: int) -> tuple[np.ndarray, np.ndarray]:
        samples = self.starts.searchsorted(slots, "right") - 1
        copies, more = slots - self.starts[samples], samples == self.samples
        samples[more] = again = self._once_more(seed, lap)[copies[more]]
        copies[more] = self.starts[again + 1] - self.starts[again]
        return samples, copies

    def before(self, samples: np.ndarray, seed: int, lap: int) -> np.ndarray:
        return self.starts[samples] + self._once_more(seed, lap).searchsorted(samples.astype(np.uint32))

    def _once_more(self, seed: int, lap: int) -> np.ndarray:
        if not self._more:
            return np.zeros(0, np.uint32)
        if (drawn := self._drawn.get((seed, lap))) is None:
            order = permutation(self.samples, seed, lap, self._purpose)
            room = min(_ONE, self._total - (self._more - 1) * _ONE)  # for the last step to land
            first = hashed(np.zeros(1), seed, lap, f"start of {self._purpose}", 1).item() % room
            steps = np.arange(self._more) * _ONE + first
            drawn = np.sort(order[self.fractions[order].cumsum(dtype=np.int64).searchsorted(steps, "right")])
            if len(self._drawn) >= self.rounds_kept:
                del self._drawn[next(iter(self._drawn))]
            self._drawn[seed, lap] = drawn
        return drawn


class Mixture:
    """Datasets with these laps, drawn in proportion to their weights, which are equal by default.

    An epoch has as many positions as the laps have slots together. Each dataset is drawn in a shuffled
    order until it is used up, and then in another. That carries on from one epoch into the next, so every
    sample of a large dataset with a small weight has its turn. With one dataset, a lap is an epoch.
    """

    def __init__(self, laps: Sequence[Lap], weights: Sequence[float] | None = None) -> None:
        self.laps, self._sizes = list(laps), [lap.size for lap in laps]
        weights = [1] * len(laps) if weights is None else weights
        for weight in weights:
            if isinstance(weight, bool) or not (isinstance(weight, Real) and isfinite(weight) and weight > 0):
                raise UsageError(f"a dataset's weight is {weight!r}; it must be a number above 0")
        if len(laps) > 1 and not all(self._sizes):
            raise UsageError("a dataset of the mixture has no samples")
        # Going through text takes 0.1 as one tenth, and not as the float that is nearest to it.
        exact = [Fraction(str(weight)) for weight in weights]
        self.shares = [weight / sum(exact[number:]) for number, weight in enumerate(exact)]
        self._parts = [weight / sum(exact) for weight in exact]
        for lap, part in zip(laps, self._parts, strict=True):
            if isinstance(lap, WeightedLap):  # `distinct` visits the rounds of an epoch in any order.
                lap.rounds_kept = int(len(self) * part / lap.size) + 2

    def __len__(self) -> int:
        return sum(self._sizes)

    def shuffled(self, positions: np.ndarray, seed: int, epoch: int) -> Draws:
        """What training finds at these positions of an epoch.

        The first dataset takes its share of all positions, evenly spaced. The second takes its share of those
        that are left, and so on. How many turns a dataset has had before a position is then one division.
        """
        draws = Draws(*np.zeros((4, len(positions)), np.int64))
        # A position times a weight's digits can overflow 64 bits, and then takes Python's integers.
        most = (int(positions.max(initial=0)) + 1 + epoch * len(self)) * max(
            s.denominator for s in self.shares
        )
        places = positions.astype(np.int64 if most < 2**63 else object) + epoch * len(self)
        waiting = np.arange(len(positions))
        for dataset, (size, share) in enumerate(zip(self._sizes, self.shares, strict=True)):
            turns = places * share.numerator // share.denominator
            own = (places + 1) * share.numerator // share.denominator > turns
            laps, within = turns[own] // size, turns[own] % size
            for lap in np.unique(laps).tolist():
                at = waiting[own][laps == lap]
                slots = shuffled(within[laps == lap], size, seed, lap, dataset)
                draws.datasets[at], draws.laps[at] = dataset, lap
                draws.samples[at], draws.copies[at] = self.laps[dataset].at(slots, seed, lap)
            places, waiting = (places - turns)[~own], waiting[~own]
        return draws

    def turns(self, position: int, epoch: int) -> list[int]:
        """How many samples training has drawn from each dataset before this position, in all epochs."""
        left, turns = position + epoch * len(self), []
        for share in self.shares:
            turns.append(left * share.numerator // share.denominator)
            left -= turns[-1]
        return turns

    def covering(self) -> int:
        """The fewest positions in which every dataset is used up."""
        enough = max(
            ceil((size + len(self.laps)) / part) for size, part in zip(self._sizes, self._parts, strict=True)
        )
        return bisect_left(
            range(enough), True, key=lambda count: all(map(ge, self.turns(count, 0), self._sizes))
        )

    def in_order(self, positions: np.ndarray) -> Draws:
        """What evaluation finds at these positions: each dataset whole, in stored order."""
        starts = np.cumsum([0, *self._sizes])
        datasets = np.searchsorted(starts, positions, side="right") - 1
        return Draws(datasets, positions - starts[datasets], *np.zeros((2, len(positions)), np.int64))
