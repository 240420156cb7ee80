"""Working ahead of the consumer, in threads and in order."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any, Self, TypeVar

T = TypeVar("T")


def ahead(items: Iterator[T], count: int) -> Iterator[T]:
    """The same items, pulled `count` places early, so that the work which each starts is under way."""
    pulled = deque(islice(items, count))
    for item in items:
        pulled.append(item)
        yield pulled.popleft()
    while pulled:
        yield pulled.popleft()


class Threads:
    """A pool whose results are asked for by calling them. With no threads, that call does the work."""

    def __init__(self, count: int, name: str) -> None:
        self._count = count
        self._pool = ThreadPoolExecutor(count, f"prep-{name}") if count else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # We do not wait for the threads, because a read may be stalled, and because the garbage collector may
        # run this on one of them.
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)

    def start(self, function: Callable[..., T], *arguments: Any) -> Callable[[], T]:
        return self._pool.submit(function, *arguments).result if self._pool else partial(function, *arguments)

    def spread(self, function: Callable[[int], T], count: int) -> list[T]:
        """`function` of each number below `count`. A thread takes a run of them, since a task has a cost."""
        length = min(8, -(-count // max(1, self._count))) or 1
        runs = [range(first, min(first + length, count)) for first in range(0, count, length)]
        results: list[Callable[[], list[Any]]] = [self.start(list, map(function, run)) for run in runs]
        return [value for result in results for value in result()]
