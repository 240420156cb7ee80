"""Byte-pair merging of one word."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from typing import NamedTuple

Skip = Callable[[], bool]  # BPE dropout's coin: true passes a merge over
_GONE = -1


class Merges(NamedTuple):
    ranks: dict[int, int]  # `left << 32 | right` to the rule's place in the order of merging
    results: list[int]  # the id that each rule makes

    def apply(self, symbols: list[int], skip: Skip | None = None) -> list[int]:
        """Merge by lowest rank, leftmost first. The heap is for long text without spaces."""
        rank_of, results = self.ranks.get, self.results
        size = len(symbols)
        ids = [*symbols, _GONE]  # the extra entry is what lies beyond both ends, and is in no rule
        before, after = list(range(-1, size)), list(range(1, size + 2))
        waiting = [
            (rank, at) for at in range(size - 1) if (rank := rank_of(ids[at] << 32 | ids[at + 1])) is not None
        ]
        heapify(waiting)
        skipped: list[tuple[int, int]] = []
        while waiting:
            rank, at = heappop(waiting)
            right = after[at]
            if rank_of(ids[at] << 32 | ids[right]) != rank:
                continue
            if skip:
                if skip():
                    skipped.append((rank, at))
                    continue
                while skipped:
                    heappush(waiting, skipped.pop())
            merged = ids[at] = results[rank]
            ids[right] = _GONE
            right = after[at] = after[right]
            before[right] = at
            if (found := rank_of(merged << 32 | ids[right])) is not None:
                heappush(waiting, (found, at))
            if (found := rank_of(ids[before[at]] << 32 | merged)) is not None:
                heappush(waiting, (found, before[at]))
        return [token for token in ids if token != _GONE]
