"""Cutting spans into clips, which must be known before shards can be planned.

Finding scenes decodes every video, so results are stored a few videos at a time, to outlast a killed build.
"""

import hashlib
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from prep.builder.plan.tasks import MediaTask, restore_error, stored_error
from prep.builder.runner import Outcomes
from prep.errors import MediaError
from prep.manifest.rows import Rejection
from prep.media.store import Store
from prep.progress import Stage
from prep.recipe import Recipe
from prep.values import Span

FOLDER = "plan/cuts"
FILES = "[0-9a-f]{32}"
_TASKS_A_FILE = 64

# By a span's first row: the `Span` of each clip, or a reason and a message.
_Cuts = dict[str, Any]


def cut_tasks(
    tasks: Iterator[MediaTask],
    recipe: Recipe,
    run: Callable[[Iterator[MediaTask]], Outcomes],
    workers: int,
    store: Store,
    stage: Stage,
    *,
    planning: int,
    reject: Callable[[Rejection], None],
) -> Iterator[MediaTask]:
    """The same tasks in the same order, with clips in place of spans."""
    batches = iter(lambda: list(islice(tasks, _TASKS_A_FILE)), [])
    while group := list(islice(batches, max(workers // 2, 1))):
        names = [f"{FOLDER}/{_digest(batch, recipe, planning)}" for batch in group]
        cuts = [_stored(store, name) for name in names]
        missing = [at for at, found in enumerate(cuts) if not found]
        homes = {sample.rows[0]: at for at in missing for task in group[at] for sample in task.items}
        for _, sample, result in run(_uncut([task for at in missing for task in group[at]])):
            if isinstance(result, MediaError):
                value: Any = stored_error(result)
                stage.rejected += len(sample.rows)
            else:
                assert isinstance(result, list)
                value = result
            cuts[homes[sample.rows[0]]][str(sample.rows[0])] = value
            stage.done += 1
        for at in missing:
            store.write(names[at], zlib.compress(json.dumps(cuts[at]).encode(), 1))
        for batch, found in zip(group, cuts, strict=True):
            yield from (_apply(task, found, reject) for task in batch)


def _uncut(tasks: list[MediaTask]) -> Iterator[MediaTask]:
    for task in tasks:
        if samples := [sample for sample in task.items if sample.clip is None]:
            yield task._replace(items=samples)


def _apply(task: MediaTask, cuts: _Cuts, reject: Callable[[Rejection], None]) -> MediaTask:
    samples = []
    for sample in task.items:
        if sample.clip is not None:
            samples.append(sample)
        elif isinstance(found := cuts[str(sample.rows[0])], dict):
            for rejection in sample.rejections(task.subject, restore_error(found)):
                reject(rejection)
        else:
            samples += sample.clips(Span(*span) for span in found)
    return task._replace(items=samples)


def _digest(tasks: list[MediaTask], recipe: Recipe, planning: int) -> str:
    content = json.dumps([planning, recipe.model_dump(), [task.stored() for task in tasks]])
    return hashlib.sha256(content.encode()).hexdigest()[:32]


def _stored(store: Store, name: str) -> _Cuts:
    with suppress(FileNotFoundError, zlib.error):
        return json.loads(zlib.decompress(store.read(name)))
    return {}
