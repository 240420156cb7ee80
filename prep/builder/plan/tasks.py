"""A task of a build: one piece of media, and the samples to be made from it."""

from typing import Any, NamedTuple

from prep.dataset.table import SampleRow
from prep.dataset.tar import sample_key
from prep.engines.engine import Task
from prep.errors import MediaError
from prep.manifest.rows import Record, Rejection
from prep.media.ref import MediaRef
from prep.values import Span


class PlannedSample(NamedTuple):
    """The rows that share one span of one piece of media."""

    source: str
    start: float | None
    end: float | None
    rows: list[int]
    captions: list[str]
    extra: list[str]
    clip: int | None = 0  # None while the span waits to be cut into clips
    position: int = -1  # shard number * shard size + place in the shard
    cut_from: str | None = None

    @property
    def key(self) -> str:
        return sample_key(self.rows[0], self.clip or 0)

    @property
    def span(self) -> Span:
        return Span(self.start, self.end, self.key)

    def rejections(self, media: MediaRef, error: MediaError) -> list[Rejection]:
        source, start, end = self[:3]
        message = f"{media}: {error.message}"
        rows = zip(self.rows, self.captions, self.extra, strict=True)
        records = (
            Record(row, source, media, text, start, end, extra, self.clip) for row, text, extra in rows
        )
        return [
            Rejection(record.row, source, start, end, error.reason, message, record) for record in records
        ]


class BuiltSample(NamedTuple):
    packed: bytes
    row: SampleRow
    counts: dict[str, int]  # this sample's share of the dataset's `Counts`


MediaTask = Task[MediaRef, PlannedSample]


def stored_task(task: MediaTask) -> list[Any]:
    return [*task.subject.stored(), task.items]


def restore_task(stored: list[Any]) -> MediaTask:
    location, member, samples = stored
    return Task(MediaRef.restore(location, member), [PlannedSample(*sample) for sample in samples])
