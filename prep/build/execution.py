"""How a build is run. Only the decoder and the device can change a byte of a shard."""

import math
from dataclasses import dataclass

from prep.errors import UsageError, require_choice
from prep.values import Part

TASK_MODULE = "prep.build.task"
CUDA_WORKERS = 4  # enough to keep a GPU's decoders busy, and each one holds a CUDA context
NVDEC_WORKERS = 8  # they mostly wait for the card, so they come on top of a worker for each core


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
    ignore_noai: bool = False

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
