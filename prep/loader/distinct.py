"""An epoch rearranged so that no two samples of a global batch agree in any of some values."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from prep.errors import UsageError
from prep.loader.mixture import Mixture
from prep.loader.randomness import AT_ONCE, permutation

# Each global batch size that an epoch has had, after the position from which it held.
Sizes = tuple[tuple[int, int], ...]


class Distinct:
    """`groups` has, for each expression, a number for each sample, equal where the values are."""

    def __init__(self, mixture: Mixture, expressions: Sequence[str], groups: Sequence[np.ndarray]) -> None:
        if len(mixture) >= 2**31:
            raise UsageError(f"distinct takes up to {2**31 - 1:,} samples an epoch, not {len(mixture):,}")
        self._mixture, self._expressions, self.groups = mixture, expressions, groups
        self._latest: dict[tuple[int, int, Sizes], np.ndarray] = {}

    def positions(self, seed: int, epoch: int, sizes: Sizes) -> np.ndarray:
        """The mixture's positions in the order of their batches, without those that sit the epoch out."""
        if (seed, epoch, sizes) not in self._latest:
            self._latest = dict(list(self._latest.items())[-1:])
            self._latest[seed, epoch, sizes] = self._arranged(seed, epoch, sizes)
        return self._latest[seed, epoch, sizes]

    def _arranged(self, seed: int, epoch: int, sizes: Sizes) -> np.ndarray:
        groups, waiting, done = self._drawn(seed, epoch), np.arange(len(self._mixture), dtype=np.int32), []
        for number, (start, size) in enumerate(sizes):
            order, placed = _arrange([values[waiting] for values in groups], size, seed, epoch)
            if not (start or placed):
                raise UsageError(
                    f"distinct {', '.join(map(repr, self._expressions))}: no {size:,} samples were found that"
                    " all differ, which one step of all ranks takes: lower batch_size"
                )
            if number + 1 == len(sizes):
                done.append(waiting[order[:placed]])
            else:  # The run went on with another global batch, which takes what was left.
                taken = sizes[number + 1][0] - start
                done.append(waiting[order[:taken]])
                waiting = np.sort(waiting[order[taken:]])
        return np.concatenate(done)

    def _drawn(self, seed: int, epoch: int) -> np.ndarray:
        """Each expression's group at each of the mixture's positions."""
        count, starts = len(self._mixture), np.cumsum([0, *(lap.samples for lap in self._mixture.laps)])
        drawn = np.empty((len(self.groups), count), np.int32)
        for first in range(0, count, AT_ONCE):
            draws = self._mixture.shuffled(np.arange(first, min(first + AT_ONCE, count)), seed, epoch)
            for row, groups in zip(drawn, self.groups, strict=True):
                row[first : first + AT_ONCE] = groups[starts[draws.datasets] + draws.samples]
        return drawn


def _arrange(groups: list[np.ndarray], size: int, seed: int, epoch: int) -> tuple[np.ndarray, int]:
    """An order of all the samples, and how many at its start make whole batches.

    The tightest expression is dealt out, which fills as many batches as any arrangement can. A sample that
    then meets its like in another expression waits for a later batch.
    """
    limits = [_most_steps(values, size) for values in groups]
    steps, chosen = min(limits)[0], np.arange(len(groups[0]), dtype=np.int32)
    if not steps:
        return chosen, 0
    for which in sorted(range(len(groups)), key=limits.__getitem__, reverse=True):
        chosen = chosen[_by_group(groups[which][chosen], steps)]
    chosen = chosen[: steps * size]
    rest = np.ones(len(groups[0]), bool)
    rest[chosen] = False
    order = np.concatenate(
        [_deal(chosen, groups[which][chosen], steps, seed, epoch), np.flatnonzero(rest)], dtype=np.int32
    )
    if len(groups) == 1:
        return order, steps * size
    seen = np.full((len(groups), max(int(values.max()) for values in groups) + 1), -1, np.int32)
    return order, _compiled()(order, np.stack(groups, axis=1), seen, size, steps) * size


def _most_steps(groups: np.ndarray, size: int) -> tuple[int, int]:
    """The most batches that can be filled with one sample of a group in each, and the number of groups."""
    with_at_least = np.bincount(np.bincount(groups), minlength=2)[:0:-1].cumsum()[::-1]
    supply = with_at_least.cumsum()  # what the groups can give to one batch, to two, and so on
    short = supply < size * np.arange(1, len(supply) + 1)
    return int(short.argmax() if short.any() else supply[-1] // size), int(with_at_least[0])


def _by_group(groups: np.ndarray, most: int) -> np.ndarray:
    """The places of the first `most` of each group, group by group in the order in which they first come."""
    places = np.arange(len(groups), dtype=np.int32)
    firsts = np.full(groups.max() + 1, len(groups), np.int32)
    np.minimum.at(firsts, groups, places)
    keys = firsts[groups].astype(np.int64)
    keys <<= 32
    keys |= places
    keys.sort()
    places = keys.astype(np.int32)
    keys >>= 32
    wanted = np.ones(len(places), bool)
    wanted[most:] = keys[most:] != keys[:-most]
    return places[wanted]


def _deal(samples: np.ndarray, groups: np.ndarray, steps: int, seed: int, epoch: int) -> np.ndarray:
    """Batch by batch, from samples that come group by group. A round gives each batch one, in a new order."""
    hands, taken = np.full((-(-len(samples) // steps), steps), -1, np.int32), np.zeros(0, np.uint32)
    for number, hand in enumerate(hands):
        own, batches = (
            slice(number * steps, (number + 1) * steps),
            permutation(steps, seed, epoch, f"deal {number}"),
        )
        if number and (left := np.count_nonzero(groups[own] == groups[own.start - 1])):
            # The rest of the last round's last group must go to other batches than its start did.
            free = np.flatnonzero(~np.isin(batches, taken))[:left]
            batches = np.concatenate([batches[free], np.delete(batches, free)])
        batches = batches[: len(samples[own])]
        hand[batches], taken = samples[own], batches[groups[own] == groups[own][-1]]
    # Large groups come first, and would otherwise all go to the first rank.
    hands = hands[permutation(len(hands), seed, epoch, "rounds")].T
    return hands[hands >= 0]


@cache
def _compiled() -> Any:
    import numba

    return numba.njit(_fill, nogil=True)


def _fill(order: np.ndarray, groups: np.ndarray, seen: np.ndarray, size: int, steps: int) -> int:
    """Move to each batch the first samples that fit it, and give the number of batches that became full."""
    for step in range(steps):
        filled = step * size
        for at in range(filled, len(order)):
            sample, fits = order[at], True
            for which in range(len(seen)):
                fits &= seen[which, groups[sample, which]] != step
            if fits:
                for which in range(len(seen)):
                    seen[which, groups[sample, which]] = step
                order[at], order[filled] = order[filled], sample
                filled += 1
                if filled == (step + 1) * size:
                    break
        else:
            return step
    return steps
