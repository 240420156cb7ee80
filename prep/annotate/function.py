"""Columns from a user's function of a batch."""

import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from prep.annotate.annotator import Annotator, ShardWork, frames_of, prepared_batches
from prep.annotate.fingerprint import fingerprint
from prep.annotate.options import FunctionOptions, RunOptions
from prep.annotate.run import AnnotationResult, annotate_dataset
from prep.dataset.annotations import Annotation
from prep.dataset.embeddings import vector_column
from prep.dataset.info import ShardInfo
from prep.dataset.origin import Origin
from prep.dataset.reader import Selection
from prep.dataset.sample import Sample
from prep.errors import UsageError
from prep.progress import Progress

BatchFunction = Callable[[dict[str, Any]], Any]

# A function that counts its calls, or loads its model at the first, is still the one that began the run.
# This leads from the state in which a run left a function to the state that it recorded.
_RECORDED: dict[tuple[str, str, str], str] = {}


def annotate_with(
    reader: Selection, function: BatchFunction, options: FunctionOptions, progress: Progress
) -> AnnotationResult:
    name = options.name or getattr(function, "__name__", "").strip("<>")
    if name in ("", "lambda"):
        raise UsageError("the function has no name for its column: give one, as in name='aesthetic'")
    place, state = (reader.store.root, name), partial(fingerprint, options.version or function)
    found = state()
    origin = _origin(function, options, found if options.overwrite else _RECORDED.get((*place, found), found))
    if options.resume and (head := Annotation(reader, name).first_head(reader.shards)):
        origin = head[0] if head[0]["kind"] == "function" else origin
    annotator = Annotator(name, origin, (), partial(_load, function, name))
    try:
        return annotate_dataset(reader, annotator, options, progress)
    finally:
        if "state" in origin:
            _RECORDED[*place, state()] = origin["state"]


def _origin(function: BatchFunction, options: FunctionOptions, state: str) -> Origin:
    if options.version:
        return {"kind": "function", "function": f"version {options.version}", "state": state}
    written = function if inspect.isroutine(function) else type(function)
    origin = {"kind": "function", "function": written.__qualname__, "state": state}
    with suppress(OSError, TypeError):  # Some prompts keep no source. It is all that releases recorded.
        origin["code"] = hashlib.sha256(inspect.getsource(written).encode()).hexdigest()[:16]
    return origin


def _load(function: BatchFunction, name: str, reader: Selection, options: RunOptions) -> ShardWork:
    from prep.annotate.models import choose_device, inference

    device = choose_device(options.device)

    def prepare(samples: list[Sample]) -> dict[str, Any]:
        return {
            "keys": [sample.key for sample in samples],
            "frames": [frames_of(reader, sample) for sample in samples],
            "captions": [sample.description()["captions"] for sample in samples],
            "device": device,
        }

    def work(shard: ShardInfo) -> Iterator[pa.Table]:
        for batch in prepared_batches(reader, shard, prepare, options.batch_size, device):
            keys = list(batch["keys"])
            with inference(device, exact=False):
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
