"""One shard's columns, made in this process or as a task of a Ray worker."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from prep.annotate.annotator import Annotator, ShardWork, shard_keys
from prep.annotate.options import RunOptions
from prep.dataset.info import ShardInfo
from prep.dataset.reader import Selection
from prep.engines.engine import Job, run_tasks
from prep.engines.open import open_ray
from prep.errors import MediaError, PrepError, UsageError

_TIMEOUT = 3600  # for one batch, and the first may have to wait for a large model's download
_REPORTS = 16  # of its progress that a worker makes within a shard


class _ShardTask(NamedTuple):
    subject: str
    items: list[range]  # of its samples
    shard: ShardInfo


def shard_columns(
    reader: Selection, shard: ShardInfo, work: ShardWork, advance: Callable[[int], None]
) -> pa.Table:
    batches = []
    for batch in work(shard):
        batches.append(batch)
        advance(len(batch))
    return _joined(reader, shard, batches)


def _joined(reader: Selection, shard: ShardInfo, batches: list[pa.Table]) -> pa.Table:
    try:
        table = pa.concat_tables(batches, promote_options="permissive")
    except pa.ArrowException as error:
        raise UsageError(f"the batches of {shard.name} gave values of different types: {error}") from None
    table = table.cast(pa.schema(map(_widened, table.schema), table.schema.metadata))
    return table.add_column(0, "key", shard_keys(reader, shard))


def _widened(field: pa.Field) -> pa.Field:
    """DuckDB, which evaluates expressions, has no half floats."""
    kind = field.type
    if pa.types.is_float16(kind):
        kind = pa.float32()
    elif pa.types.is_struct(kind):
        kind = pa.struct(map(_widened, kind))
    elif pa.types.is_large_list(kind):
        kind = pa.large_list(_widened(kind.value_field))
    elif pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        kind = pa.list_(_widened(kind.value_field), getattr(kind, "list_size", -1))
    return field.with_type(kind)


def shards_on_ray(
    reader: Selection,
    annotator: Annotator,
    shards: list[ShardInfo],
    options: RunOptions,
    advance: Callable[[int], None],
) -> Iterator[tuple[ShardInfo, pa.Table]]:
    """Workers only read the dataset. Their columns come back to the caller, who holds the lock."""
    with closing(open_ray(options.address, options.workers)) as engine:
        from ray import cloudpickle

        try:
            # Unlike pickle, this can send a function that was written in a script or a notebook.
            settings = cloudpickle.dumps((reader.store.root, annotator.load, options))
        except (TypeError, pickle.PicklingError) as error:
            raise UsageError(f"{annotator.name} cannot be sent to Ray's workers: {error}") from None
        on_gpu = options.device == "cuda" or (options.device is None and engine.has_gpu())
        reports = 1 if annotator.origin["kind"] == "table" else _REPORTS
        tasks = (_ShardTask(shard.name, _stretches(shard.samples, reports), shard) for shard in shards)
        with (
            engine.workers(Job(__name__, settings, _TIMEOUT, gpu_share=on_gpu), options.workers) as workers,
            closing(run_tasks(workers, tasks)) as outcomes,
        ):
            for (_, _, shard), stretch, result in outcomes:
                if isinstance(result, MediaError):
                    raise PrepError(
                        f"the worker for {shard.name} was lost ({result.reason}); the same command resumes"
                    )
                if isinstance(result, PrepError):
                    raise result
                advance(len(stretch))
                if result is not None:
                    yield shard, result


def _stretches(samples: int, most: int) -> list[range]:
    """A task's items. The first is empty, and says that the model is loaded. The last brings the columns."""
    step = -(-samples // most)
    return [range(0), *(range(first, min(first + step, samples)) for first in range(0, samples, step))]


def load(settings: bytes) -> None:
    """A model is loaded only after the fork, which CUDA and torch's threads do not survive."""


def run_task(task: _ShardTask, settings: bytes, beat: Callable[[], None]) -> Iterator[tuple[int, Any]]:
    shard, batches, done, index = task.shard, [], 0, 0
    result: pa.Table | PrepError
    try:
        reader, work = _loaded(settings)
        for batch in chain([None], work(shard)):
            if batch is not None:
                batches.append(batch)
                done += len(batch)
                beat()
            while index < len(task.items) - 1 and task.items[index].stop <= done:
                yield index, None
                index += 1
        result = _joined(reader, shard, batches)
    except PrepError as error:
        result = error
    except Exception as error:  # noqa: BLE001  A user's function may raise anything, and the caller must hear it.
        result = PrepError(f"a worker failed on {shard.name}: {type(error).__name__}: {error}")
    yield from ((last, result) for last in range(index, len(task.items)))


@cache
def _loaded(settings: bytes) -> tuple[Selection, ShardWork]:
    root, load, options = pickle.loads(settings)
    reader = Selection(root)
    return reader, load(reader, options)
