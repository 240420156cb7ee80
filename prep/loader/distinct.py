"""An epoch rearranged so that no two samples of a global batch agree in any of some values."""

from collections.abc import Callable, Sequence
from functools import cache
from math import isqrt
from typing import Any

import numpy as np

from prep.errors import UsageError
from prep.loader.mixture import Draws, Mixture
from prep.loader.randomness import AT_ONCE, permutation

# Each global batch size that an epoch has had, after the position from which it held.
Sizes = tuple[tuple[int, int], ...]
_TRIALS, _QUICKLY_ARRANGED = 8, 50_000  # epochs, and the samples in one
_FAR = 1 << 20  # epochs


class Distinct:
    """`groups` has, for each expression, a number for each sample, equal where the values are.

    `drawn` gives such numbers for what is drawn anew each time that a sample comes, from the seed.
    """

    def __init__(
        self,
        mixture: Mixture,
        expressions: Sequence[str],
        groups: Sequence[np.ndarray],
        drawn: Callable[[Draws, int], np.ndarray] | None = None,
    ) -> None:
        if len(mixture) >= 2**31:
            raise UsageError(f"distinct takes up to {2**31 - 1:,} samples an epoch, not {len(mixture):,}")
        self._mixture, self._expressions, self.groups, self._drawn = mixture, expressions, groups, drawn
        self._varies = bool(drawn) or len(groups) > 1 or len(mixture.laps) > 1 or mixture.laps[0].varies
        self._trials = _TRIALS if self._varies and len(mixture) <= _QUICKLY_ARRANGED else 1
        self._lengths: dict[tuple[int, int], int] = {}
        self._latest: dict[tuple[int, int, int], tuple[np.ndarray, int]] = {}

    def length(self, seed: int, size: int) -> int:
        """The samples in every epoch of global batches of this size. Schedules and trainers count on it.

        Where epochs differ in what they could fill, it is the least of a few, or a little less than the
        first one's, so that hardly any falls short.
        """
        if (seed, size) not in self._lengths:
            tried = (self._arranged(seed, epoch, size)[1] for epoch in reversed(range(self._trials)))
            if not (length := min(filter(None, tried), default=0)):
                raise UsageError(
                    f"distinct {', '.join(map(repr, self._expressions))}: no {size:,} samples were found that"
                    " all differ, which one step of all ranks takes: lower batch_size"
                )
            spare = 3 * isqrt(length) // size if self._varies and self._trials == 1 else 0
            self._lengths[seed, size] = max(length - spare * size, size)
        return self._lengths[seed, size]

    def positions(self, seed: int, epoch: int, sizes: Sizes) -> np.ndarray:
        """The mixture's positions in the order of their batches, without those that sit the epoch out.

        An epoch that falls short takes the positions of one far ahead, or at last of one that was tried.
        """
        length = self.length(seed, sizes[0][1])
        for taken_from in (*range(epoch, epoch + _TRIALS * _FAR, _FAR), *range(self._trials)):
            order, placed = self._arranged(seed, taken_from, sizes[0][1])
            if placed >= length:
                break
        for start, size in sizes[1:]:  # The run went on with another global batch, which takes what was left.
            waiting = np.sort(order[start:])
            rest, placed = _arrange(list(self._at(waiting, seed, taken_from)), size, seed, taken_from)
            order, length = np.concatenate([order[:start], waiting[rest]]), start + placed
        offset = (taken_from - epoch) * len(self._mixture)
        return order[:length] + np.int64(offset) if offset else order[:length]

    def _arranged(self, seed: int, epoch: int, size: int) -> tuple[np.ndarray, int]:
        if (seed, epoch, size) not in self._latest:
            self._latest.clear()
            groups = self._at(np.arange(len(self._mixture), dtype=np.int32), seed, epoch)
            self._latest[seed, epoch, size] = _arrange(list(groups), size, seed, epoch)
        return self._latest[seed, epoch, size]

    def _at(self, positions: np.ndarray, seed: int, epoch: int) -> np.ndarray:
        """A row of groups for each expression, and one for what is drawn."""
        starts = np.cumsum([0, *(lap.samples for lap in self._mixture.laps)])
        found = np.empty((len(self.groups) + bool(self._drawn), len(positions)), np.int32)
        for some in (slice(first, first + AT_ONCE) for first in range(0, len(positions), AT_ONCE)):
            draws = self._mixture.shuffled(positions[some], seed, epoch)
            rows = [groups[starts[draws.datasets] + draws.samples] for groups in self.groups]
            found[:, some] = [*rows, self._drawn(draws, seed)] if self._drawn else rows
        return found


def numbered(hashes: np.ndarray) -> np.ndarray:
    """For each hash the place of the first that equals it. As in SQL, NULL agrees with nothing."""
    order = hashes.argsort().astype(np.int32)
    ordered = hashes[order]
    new = ordered == 0
    new[1:] |= ordered[1:] != ordered[:-1]
    new[0] = True
    groups = np.empty_like(order)
    groups[order] = np.minimum.reduceat(order, np.flatnonzero(new))[new.cumsum(dtype=np.int32) - 1]
    return groups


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
