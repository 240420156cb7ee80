"""What a source of columns must say about itself, and how a run of one is executed."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from prep.dataset.annotations import Origin
from prep.dataset.info import ShardInfo
from prep.dataset.reader import DatasetReader
from prep.errors import UsageError, require_choice
from prep.values import Part


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """docs/annotating.md explains each. None of them is part of a column's origin."""

    batch_size: int = 16
    device: str | None = None
    precision: str = "float32"
    replace: bool = False
    part: str = "0/1"
    engine: str = "local"
    address: str | None = None
    workers: int | None = None

    def __post_init__(self) -> None:
        require_choice("precision", self.precision, ("float32", "bfloat16", "float16"))
        require_choice("engine", self.engine, ("local", "ray"))
        Part.parse(self.part)
        require_count("batch_size", self.batch_size)
        if self.workers is not None:
            require_count("workers", self.workers)
        if self.engine == "local" and (self.address or self.workers):
            raise UsageError("address and workers are for a Ray cluster: set engine to 'ray'")
        if self.engine == "ray" and self.device not in (None, "cpu", "cuda"):
            raise UsageError(f"device is {self.device!r}; Ray assigns the GPUs, so it must be cpu or cuda")


# Gives a shard's columns, without `key`, for one run of samples after another.
ShardWork = Callable[[ShardInfo], Iterator[pa.Table]]


@dataclass(frozen=True)
class Annotator:
    """It is light and travels to each worker, where `load` then does what is slow, once."""

    name: str  # of its folder
    origin: Origin
    columns: tuple[str, ...]  # those that are known before it runs
    load: Callable[[DatasetReader, RunOptions], ShardWork]
    verb: str = "annotate"  # its command
    activity: str = "Annotating"  # the word beside its progress bar
    repeatable: bool = True  # whether the same origin is sure to give the same values


def default_name(kind: str, source: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", f"{kind} {source}".lower())[:100].rstrip("_")


def require_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise UsageError(f"{name} is {value!r}; it must be a whole number above 0")
