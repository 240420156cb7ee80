"""The units of work of a build, and what comes of them."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from prep.dataset.table import SampleRow
from prep.dataset.tar import sample_key
from prep.errors import MediaError, Reason
from prep.values import Rejection, Span

if TYPE_CHECKING:
    from prep.recipe import Recipe
    from prep.text.tokenizer import Tokenizer

# Reasons that lie in the circumstances and not in the row or its media, so a retry can succeed.
PASSING = frozenset({
    Reason.MISSING, Reason.UNREADABLE, Reason.TIMEOUT, Reason.CRASHED, Reason.OUT_OF_MEMORY,
    Reason.NEEDS_DOWNLOAD, Reason.DOWNLOAD_FAILED,
})  # fmt: skip


class Job(NamedTuple):
    """What every task of a build needs. A worker gets it once."""

    recipe: "Recipe"
    tokenizer: "Tokenizer"
    decoder: str
    device: str
    download: bool
    timeout: float
    max_memory: float


class Planned(NamedTuple):
    """A sample to be: the rows that share one span of one piece of media."""

    source: str
    start: float | None
    end: float | None
    rows: list[int]
    captions: list[str]
    extra: list[str]
    clip: int | None = 0  # None while the span waits to be cut into clips
    position: int = -1  # shard number * shard size + place in the shard

    @property
    def span(self) -> Span:
        return Span(self.start, self.end, sample_key(self.rows[0], self.clip or 0))


class Task(NamedTuple):
    """One pass over one piece of media: it builds `samples`, or cuts them when they wait for that."""

    path: str
    member: tuple[int, int] | None
    samples: list[Planned]
    threads: int = 1
    fetched: str | bytes | MediaError | None = None  # what a download gave: a temporary file, or its content

    def stored(self) -> tuple[Any, ...]:
        return self[:3]

    @classmethod
    def restore(cls, stored: list[Any]) -> "Task":
        path, member, samples = stored
        return cls(path, member and tuple(member), [Planned(*sample) for sample in samples])


class Built(NamedTuple):
    sample: bytes
    row: SampleRow
    counts: dict[str, int]  # this sample's share of the dataset's `Counts`


Result = Built | list[Span] | MediaError

# Runs one task somewhere, and yields each sample's index in it once, with its result.
Worker = Callable[[Task], Iterator[tuple[int, Result]]]


class Failure(NamedTuple):
    """A rejected sample, with all that a retry needs. `path` is empty when the manifest rejected its row."""

    path: str
    member: tuple[int, int] | None
    sample: Planned
    reason: Reason
    message: str
    run: int  # the newest run when it failed: any later retry has taken it over

    @classmethod
    def of_task(cls, task: Task, sample: Planned, error: MediaError, run: int) -> "Failure":
        name = f"{sample.source} in {task.path}" if task.member else task.path
        return cls(task.path, task.member, sample, error.reason, f"{name}: {error.message}", run)

    @classmethod
    def of_row(cls, rejection: Rejection, run: int) -> "Failure":
        row, source, start, end, reason, message = rejection
        return cls("", None, Planned(source, start, end, [row], [], []), reason, message, run)

    @classmethod
    def restore(cls, stored: list[Any]) -> "Failure":
        path, member, sample, reason, message, run = stored
        return cls(path, member and tuple(member), Planned(*sample), Reason(reason), message, run)

    def rejections(self) -> list[Rejection]:
        source, start, end, rows, *_ = self.sample
        return [Rejection(row, source, start, end, self.reason, self.message) for row in rows]
