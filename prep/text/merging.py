"""Byte-pair merging of one word."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from itertools import pairwise
from typing import NamedTuple

Skip = Callable[[], bool]  # BPE dropout's coin: true passes a merge over
_GONE = -1  # what lies beyond both ends of a word; it is in no rule
_SHORT = 48


class Merges(NamedTuple):
    ranks: dict[int, int]  # `left << 32 | right` to the rule's place in the order of merging
    results: list[int]  # the id that each rule makes

    def apply(self, symbols: list[int], skip: Skip | None = None) -> list[int]:
        """Merge by lowest rank, leftmost first."""
        if skip or len(symbols) > _SHORT:
            return self._apply_with_heap(symbols, skip)
        # Scanning is quadratic, but twice as fast on ordinary words, and new words are most of the cost.
        rank_of, results = self.ranks.get, self.results
        none = len(results)
        ids = [*symbols, _GONE]
        ranks = [rank_of(left << 32 | right, none) for left, right in pairwise(ids)]
        while (rank := min(ranks)) != none:
            at = ranks.index(rank)
            del ids[at], ranks[at]
            merged = ids[at] = results[rank]
            ranks[at] = rank_of(merged << 32 | ids[at + 1], none)
            if at:
                ranks[at - 1] = rank_of(ids[at - 1] << 32 | merged, none)
        return ids[:-1]

    def _apply_with_heap(self, symbols: list[int], skip: Skip | None) -> list[int]:
        rank_of, results = self.ranks.get, self.results
        size = len(symbols)
        ids = [*symbols, _GONE]
        before, after = list(range(-1, size)), list(range(1, size + 2))
        waiting = [
            (rank, at) for at in range(size - 1) if (rank := rank_of(ids[at] << 32 | ids[at + 1])) is not None
        ]
        heapify(waiting)
        skipped: list[tuple[int, int]] = []
        while waiting:
            rank, at = heappop(waiting)
            # Outdated entries toss the coin too, so that a rate splits as much as it does in youtokentome.
            if skip:
                if skip():
                    skipped.append((rank, at))
                    continue
                while skipped:
                    heappush(waiting, skipped.pop())
            right = after[at]
            if rank_of(ids[at] << 32 | ids[right]) != rank:
                continue
            merged = ids[at] = results[rank]
            ids[right] = _GONE
            right = after[at] = after[right]
            before[right] = at
            if (found := rank_of(merged << 32 | ids[right])) is not None:
                heappush(waiting, (found, at))
            if (found := rank_of(ids[before[at]] << 32 | merged)) is not None:
                heappush(waiting, (found, before[at]))
        return [token for token in ids if token != _GONE]
