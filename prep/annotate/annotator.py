"""What a source of columns says about itself, and what it reads of a shard."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyarrow as pa

from prep.annotate.fingerprint import fingerprint
from prep.annotate.options import RunOptions
from prep.columns.sources import AnnotatedColumns, Column
from prep.dataset.info import ShardInfo
from prep.dataset.origin import Origin, model_name, model_record
from prep.dataset.reader import Selection
from prep.dataset.sample import Sample
from prep.engines.engine import usable_cores
from prep.errors import UsageError

if TYPE_CHECKING:
    import torch

_Prepared = TypeVar("_Prepared")

# A name or a path, or an object with `encode_text`, and `encode_image` or `encode_video`.
Model = Any
# Gives a shard's columns, without `key`, for one run of samples after another.
ShardWork = Callable[[ShardInfo], Iterator[pa.Table]]
PRECISION = "precision"  # in an origin, and in the metadata of the tables that a model gives


@dataclass(frozen=True)
class Annotator:
    """It is light and travels to each worker, where `load` then does what is slow, once."""

    name: str  # of its folder
    origin: Origin
    columns: tuple[str, ...]  # those that are known before it runs
    load: Callable[[Selection, RunOptions], ShardWork]
    verb: str = "annotate"  # its command
    activity: str = "Annotating"  # the word beside its progress bar


def default_name(kind: str, source: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", f"{kind} {source}".lower())[:100].rstrip("_")


def is_name(model: Model) -> bool:
    return isinstance(model, str | os.PathLike)


def model_object(model: Model) -> Any:
    """The object that has the methods, which `DistributedDataParallel` keeps as its `module`."""
    for one in (model, getattr(model, "module", None)):
        if any(callable(getattr(one, f"encode_{what}", None)) for what in ("text", "image", "video")):
            return one
    raise UsageError(
        f"the model is a {type(model).__name__}: give a name, a path, or an object with encode_text and"
        " encode_image or encode_video. A function of a batch goes to `annotate`"
    )


def record_of(model: Model, processor: Any = None) -> Origin:
    """What tells a model from any other."""
    if is_name(model):
        return model_record(model)
    model = model_object(model)
    state = model = getattr(model, "_orig_mod", model)  # as it was before `torch.compile`
    if hasattr(model, "state_dict"):  # Its mode, its hooks and its trainer come and go.
        settings = [(type(one), _settings(one)) for one in model.modules()]
        state = settings, dict(model.state_dict())
    inputs = repr((processor, getattr(processor, "_view", None)))
    return {"model": type(model).__name__, "weights": fingerprint((state, inputs)), "object": True}


def name_of(model: Model | None, processor: Any = None) -> str | None:
    """What a model's stored vectors are found by."""
    if model is None:
        return None
    return os.fspath(model) if is_name(model) else model_name(record_of(model, processor))


def _settings(module: Any) -> dict[str, Any]:
    plain = {key: value for key, value in vars(module).items() if isinstance(value, str | int | float)}
    return {key: value for key, value in plain.items() if key != "training" and not key.startswith("_")}


def inputs_record(columns: Iterable[Column]) -> Origin:
    """What was made from an annotation's values is stale once something else has replaced them."""
    sources = [one.source.origin for one in columns if isinstance(one.source, AnnotatedColumns)]
    return {"inputs": fingerprint(sources)} if sources else {}


def prepared_batches(
    reader: Selection,
    shard: ShardInfo,
    prepare: Callable[[list[Sample]], _Prepared],
    size: int,
    device: "torch.device",
) -> Iterator[_Prepared]:
    """`prepare` runs in other threads: one beside a model that needs the cores itself, and more for a GPU."""
    threads = 1 if device.type == "cpu" else min(usable_cores(), 8)
    samples = reader.samples(shard, range(shard.samples))
    ahead: deque[Future[_Prepared]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        while batch := list(islice(samples, size)):
            ahead.append(pool.submit(prepare, batch))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def evenly_spaced(length: int, most: int) -> list[int]:
    """The middles of equal stretches of `length` frames, or all of them when they are few."""
    count = min(length, most)
    return [(2 * number + 1) * length // (2 * count) for number in range(count)]


def frames_of(reader: Selection, sample: Sample, most: int | None = None) -> np.ndarray:
    """Evenly spaced uint8 frames: by default as many as the recipe names, which a stored clip exceeds."""
    usual = reader.recipe.frame_count
    stored = len(sample.description()["timestamps"]) if reader.recipe.stores_clips else usual
    frames = reader.payload.pictures(sample, evenly_spaced(stored, most or usual))
    # They may be a read-only view of the shard, which torch warns of and a user's function cannot change.
    return np.require(frames, requirements="W")


def shard_keys(reader: Selection, shard: ShardInfo) -> pa.Array:
    return pa.array(np.ascontiguousarray(reader.index(shard)["key"])).cast(pa.string())
