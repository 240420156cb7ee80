"""Which dataset and sample stand at a position: a pure function of seed, epoch and weights."""

from collections.abc import Sequence
from fractions import Fraction
from math import isfinite
from numbers import Real
from typing import NamedTuple

import numpy as np

from prep.errors import UsageError
from prep.loader.randomness import shuffled


class Draws(NamedTuple):
    """What stands at some positions. Each field has one number for each position."""

    datasets: np.ndarray
    samples: np.ndarray  # Each is a sample's number within its own dataset.
    # How often the sample's dataset was used up before. A small dataset comes round several times in an
    # epoch, so this, and not the epoch, is what should seed a sample's augmentation.
    laps: np.ndarray

    @classmethod
    def one(cls, dataset: int, sample: int, lap: int) -> "Draws":
        return cls(*np.array([[dataset], [sample], [lap]]))


class Mixture:
    """Datasets of these sizes, drawn in proportion to their weights, which are equal by default.

    An epoch has as many positions as the datasets have samples together. Each dataset is drawn in a shuffled
    order until it is used up, and then in another. That carries on from one epoch into the next, so every
    sample of a large dataset with a small weight has its turn. With one dataset, a lap is an epoch.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float] | None = None) -> None:
        weights = [1] * len(sizes) if weights is None else weights
        for weight in weights:
            if isinstance(weight, bool) or not (isinstance(weight, Real) and isfinite(weight) and weight > 0):
                raise UsageError(f"a dataset's weight is {weight!r}; it must be a number above 0")
        if len(sizes) > 1 and not all(sizes):
            raise UsageError("a dataset of the mixture has no samples")
        # Going through text takes 0.1 as one tenth, and not as the float that is nearest to it.
        exact = [Fraction(str(weight)) for weight in weights]
        self._sizes = list(sizes)
        self.shares = [weight / sum(exact[number:]) for number, weight in enumerate(exact)]

    def __len__(self) -> int:
        return sum(self._sizes)

    def shuffled(self, positions: np.ndarray, seed: int, epoch: int) -> Draws:
        """What training finds at these positions of an epoch.

        The first dataset takes its share of all positions, evenly spaced. The second takes its share of those
        that are left, and so on. How many turns a dataset has had before a position is then one division.
        """
        draws = Draws(*np.zeros((3, len(positions)), np.int64))
        # These are Python's integers, because a position times a weight's digits can overflow 64 bits.
        places, waiting = positions.astype(object) + epoch * len(self), np.arange(len(positions))
        for dataset, (size, share) in enumerate(zip(self._sizes, self.shares, strict=True)):
            turns = places * share.numerator // share.denominator
            own = (places + 1) * share.numerator // share.denominator > turns
            laps, within = turns[own] // size, turns[own] % size
            for lap in set(laps.tolist()):
                at = waiting[own][laps == lap]
                draws.datasets[at], draws.laps[at] = dataset, lap
                draws.samples[at] = shuffled(within[laps == lap], size, seed, lap, dataset)
            places, waiting = (places - turns)[~own], waiting[~own]
        return draws

    def turns(self, position: int, epoch: int) -> list[int]:
        """How many samples training has drawn from each dataset before this position, in all epochs."""
        left, turns = position + epoch * len(self), []
        for share in self.shares:
            turns.append(left * share.numerator // share.denominator)
            left -= turns[-1]
        return turns

    def in_order(self, positions: np.ndarray) -> Draws:
        """What evaluation finds at these positions: each dataset whole, in stored order."""
        starts = np.cumsum([0, *self._sizes])
        datasets = np.searchsorted(starts, positions, side="right") - 1
        return Draws(datasets, positions - starts[datasets], np.zeros_like(positions))
