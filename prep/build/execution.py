"""How a build is run. Only the decoder and the device can change a byte of a shard."""

import math
import os
import re
from dataclasses import dataclass
from typing import NamedTuple

from prep.errors import UsageError, require_choice

CUDA_WORKERS = 4  # enough to keep a GPU's decoders busy, and each one holds a CUDA context


class Part(NamedTuple):
    """One of `of` processes that share a build."""

    number: int = 0
    of: int = 1

    @classmethod
    def parse(cls, text: str) -> "Part":
        """N/N is 0/N, so a job array may count from 0 or from 1."""
        match = re.fullmatch(r"(\d+)/([1-9]\d*)", text)
        if not match or int(match[1]) > int(match[2]):
            raise UsageError(f"part is {text!r}; it must be I/N, with I from 0 to N-1 or from 1 to N")
        return cls(int(match[1]) % int(match[2]), int(match[2]))

    def share(self, items: range) -> range:
        """Adjacent items, so that few videos are decoded by two parts."""
        return items[len(items) * self.number // self.of : len(items) * (self.number + 1) // self.of]


@dataclass(frozen=True)
class Execution:
    decoder: str | None = None
    device: str = "cpu"
    workers: int | None = None
    engine: str = "local"
    address: str | None = None
    part: str = "0/1"
    timeout: float = 300
    max_memory: float = 8
    max_rejected: float | None = None
    download: bool = False
    connections: int = 16
    max_download: float = 4
    append: bool = False
    retry_rejected: bool = False

    def __post_init__(self) -> None:
        require_choice("engine", self.engine, ("local", "ray"))
        for name in ("workers", "timeout", "max_memory", "connections", "max_download"):
            value = getattr(self, name)
            if value is not None and not 0 < value < 1e6:
                raise UsageError(f"{name} is {value!r}; it must be above 0 and below a million")
        budget = self.max_rejected
        if budget is not None and not (0 <= budget < math.inf and (budget < 1 or budget % 1 == 0)):
            raise UsageError(f"max_rejected is {budget!r}; it must be a count, or a share below 1")
        if self.address and self.engine != "ray":
            raise UsageError("address names a Ray cluster: set engine to 'ray'")
        if self.own_part.of > 1 and self.retry_rejected:
            raise UsageError(
                "--retry-rejected does not go with --part: run it alone, once the parts are done"
            )

    @property
    def own_part(self) -> Part:
        return Part.parse(self.part)

    def local_workers(self, device: str) -> int:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return self.workers or (cores if device == "cpu" else CUDA_WORKERS)
