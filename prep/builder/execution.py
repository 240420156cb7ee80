"""How a build is run. Only the decoder and the device can change a byte of a shard."""

from typing import Annotated, Self

from pydantic import model_validator

from prep.errors import UsageError, require_choice
from prep.options import Flag, Options
from prep.values import Part

TASK_MODULE = "prep.builder.task"
CUDA_WORKERS = 4  # enough to keep a GPU's decoders busy, and each one holds a CUDA context
NVDEC_WORKERS = 8  # they mostly wait for the card, so they come on top of a worker for each core


class Execution(Options):
    decoder: Annotated[
        str | None, Flag("pyav, torchcodec, vali or nvdec.", "NAME", "pyav; torchcodec on CUDA")
    ] = None
    device: Annotated[str, Flag("cpu, cuda or cuda:N.", "NAME")] = "cpu"
    workers: Annotated[int | None, Flag("Files decoded at once.", "N", "one a core")] = None
    engine: Annotated[str, Flag("local or ray.", "NAME")] = "local"
    address: Annotated[str | None, Flag("The Ray cluster.", "HOST:PORT", "start one here")] = None
    part: Annotated[str, Flag("Build one of N parts, as a task of a job array.", "I/N")] = "0/1"
    timeout: Annotated[float, Flag("The limit for one sample, or one download.", "SECONDS")] = 300
    max_memory: Annotated[float, Flag("The limit for one CPU worker.", "GB")] = 8
    max_rejected: Annotated[float | None, Flag("Stop past this count, or this share below 1.", "N")] = None
    download: Annotated[bool, Flag("Fetch http(s) media.")] = False
    connections: Annotated[int, Flag("Downloads at once from one host.", "N")] = 16
    max_download: Annotated[float, Flag("The limit for one download, or one member of an archive.", "GB")] = 4
    append: Annotated[bool, Flag("Add the rows that the dataset does not have yet.")] = False
    retry_rejected: Annotated[bool, Flag("Try again what failed for a reason that can pass.")] = False
    ignore_noai: Annotated[bool, Flag("Also download what its server marks as noai or noimageai.")] = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        require_choice("engine", self.engine, ("local", "ray"))
        for name in ("workers", "timeout", "max_memory", "connections", "max_download"):
            value = getattr(self, name)
            if value is not None and not 0 < value < 1e6:
                raise UsageError(f"{name} is {value!r}; it must be above 0 and below a million")
        budget = self.max_rejected
        if budget is not None and not (budget >= 0 and (budget < 1 or budget % 1 == 0)):
            raise UsageError(f"max_rejected is {budget!r}; it must be a count, or a share below 1")
        if self.address and self.engine != "ray":
            raise UsageError("address names a Ray cluster: set engine to 'ray'")
        if self.own_part.of > 1 and self.retry_rejected:
            raise UsageError(
                "--retry-rejected does not go with --part: run it alone, once the parts are done"
            )
        return self

    @property
    def own_part(self) -> Part:
        return Part.parse(self.part)
