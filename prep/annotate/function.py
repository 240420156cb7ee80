"""Columns from a user's function of a batch."""

import hashlib
import inspect
import marshal
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from prep.annotate.annotator import Annotator, RunOptions, ShardWork
from prep.annotate.batches import captions_of, frames_of, prepared_batches
from prep.dataset.annotations import vector_column
from prep.dataset.info import ShardInfo
from prep.dataset.reader import DatasetReader
from prep.dataset.sample import Sample
from prep.errors import UsageError

BatchFunction = Callable[[dict[str, Any]], Any]


def function_annotator(function: BatchFunction, name: str | None = None) -> Annotator:
    if not (name := name or getattr(function, "__name__", "").strip("<>")) or name == "lambda":
        raise UsageError("the function has no name for its column: give one, as in name='aesthetic'")
    written = function if inspect.isroutine(function) else type(function)
    origin = {"kind": "function", "function": written.__qualname__}
    # An edited function must not carry on from the old one's values.
    try:
        code = inspect.getsource(written).encode()
    except (OSError, TypeError):
        # Some prompts keep no source. Later versions of marshal do not always give the same bytes.
        code = marshal.dumps(getattr(written, "__code__", None), 2)
    origin["code"] = hashlib.sha256(code).hexdigest()[:16]
    return Annotator(name, origin, (), partial(_load, function, name), repeatable=False)


def _load(function: BatchFunction, name: str, reader: DatasetReader, options: RunOptions) -> ShardWork:
    from prep.annotate.models import choose_device, inference

    device = choose_device(options.device)

    def prepare(samples: list[Sample]) -> dict[str, Any]:
        return {
            "keys": [sample.key for sample in samples],
            "frames": [frames_of(reader, sample) for sample in samples],
            "captions": captions_of(samples),
            "device": device,
        }

    def work(shard: ShardInfo) -> Iterator[pa.Table]:
        for batch in prepared_batches(reader, shard, prepare, options.batch_size, device):
            keys = list(batch["keys"])
            with inference():
                result = function(batch)
            columns = result if isinstance(result, Mapping) and result else {name: result}
            yield pa.table({str(each): _column(each, values, keys) for each, values in columns.items()})

    return work


def _column(name: str, values: Any, keys: list[str]) -> pa.Array:
    place = f"the function's {name!r} for the {len(keys)} samples from {keys[0]}"
    if isinstance(values, str | bytes):
        raise UsageError(f"{place} is one text; it must have a value for each sample")
    try:
        values = _on_host(values)
        if isinstance(values, np.ndarray) and values.ndim == 2:
            column = pa.array(values[:, 0]) if values.shape[1] == 1 else vector_column(values)
        else:
            column = pa.array(list(map(_on_host, values)) if isinstance(values, list | tuple) else values)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise UsageError(f"{place} is not a list of values of one type: {error}") from None
    if len(column) != len(keys):
        raise UsageError(f"{place} has {len(column)} values")
    return column


def _on_host(values: Any) -> Any:
    if not hasattr(values, "detach"):
        return values
    return (values.float() if values.is_floating_point() else values).detach().cpu().numpy()[()]
