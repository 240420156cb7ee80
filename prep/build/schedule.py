"""The order of the last tasks, so that all cores finish together."""

import os
from collections import deque
from collections.abc import Iterable, Iterator

from prep.build.work import Task

_TAIL_PER_WORKER = 16
_MAX_THREADS = 16


def schedule(tasks: Iterable[Task], workers: int) -> Iterator[Task]:
    """Tasks in their order, but the last ones largest first, with threads for any that outweighs the rest."""
    tail: deque[Task] = deque()
    for task in tasks:
        tail.append(task)
        if len(tail) > _TAIL_PER_WORKER * workers:
            yield tail.popleft()
    weighed = sorted(((cost(task), task) for task in tail), key=lambda pair: -pair[0])
    total = sum(weight for weight, _ in weighed)
    for weight, task in weighed:
        yield task._replace(threads=min(max(round(workers * weight / total), 1), _MAX_THREADS))


def cost(task: Task) -> int:
    """Decoding time grows with the size of the media, which is all that is known without opening it."""
    path = task.fetched if isinstance(task.fetched, str) else task.path
    try:
        return 1 + (task.member[1] if task.member else os.path.getsize(path))
    except (OSError, ValueError):
        return 1
