"""What becomes of each numbered row of a manifest."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from prep.errors import Reason
from prep.media.identity import Identity
from prep.media.ref import MediaRef

# These reasons may lie in the circumstances, not in the row or its media, so another try can succeed.
PASSING = frozenset({
    Reason.MISSING, Reason.UNREADABLE, Reason.TIMEOUT, Reason.CRASHED, Reason.OUT_OF_MEMORY,
    Reason.NEEDS_DOWNLOAD, Reason.DOWNLOAD_FAILED, Reason.OPTED_OUT, Reason.NEEDS_FRAMES,
    Reason.TRUNCATED, Reason.DAMAGED, Reason.TOO_LARGE,
})  # fmt: skip
BATCH = 512  # rows that are handled at once. More would leave the processor's cache


def batches(items: Iterable[Any]) -> Iterator[list[Any]]:
    rest = iter(items)
    return iter(lambda: list(islice(rest, BATCH)), [])


class Record(NamedTuple):
    """A usable row: a caption for a span of one piece of media."""

    row: int
    source: str  # as the manifest gives it
    media: MediaRef
    caption: str
    start: float | None = None  # None is the start of the video
    end: float | None = None  # None is its end
    extra: str = "{}"  # the row's other columns, as JSON
    clip: int | None = None  # its number, when the span is one of the clips that the row was cut into
    cut_from: str | None = None  # the video that its file is a clip of, where the layout says so
    slack: float = 0  # these two are as in `Span`
    cut_in: str | None = None


class Rejection(NamedTuple):
    """A row that is not in the dataset, and why."""

    row: int
    source: str
    start: float | None
    end: float | None
    reason: Reason
    message: str
    record: Record | None = None  # what to try again, when it was the media that failed
    identity: Identity | None = None  # of that media, when it could be read

    @property
    def can_pass(self) -> bool:
        if self.reason is Reason.TOO_LARGE:  # for --max-download, which keeps the media from being read
            return bool(self.record and not self.identity)
        if self.reason in (Reason.TRUNCATED, Reason.DAMAGED):  # an archive can be downloaded again
            return bool(self.record and self.record.media.member)
        return self.reason in PASSING

    def listed(self) -> dict[str, Any]:
        """Its line of `rejected.jsonl`."""
        return dict(zip(self._fields[:6], self, strict=False))

    def stored(self) -> list[Any]:
        """Its form in a plan or a receipt."""
        record = self.record
        retry = record and [*record.media.stored(), record.caption, *record[6:]]
        return [*self[:6], retry, self.identity]

    @classmethod
    def restore(cls, stored: list[Any]) -> "Rejection":
        row, source, start, end, reason, message, retry, identity = stored
        record = retry and Record(row, source, MediaRef.restore(*retry[:2]), retry[2], start, end, *retry[3:])
        return cls(row, source, start, end, Reason(reason), message, record, identity and Identity(*identity))


class Unselected(NamedTuple):
    """A row left out on purpose, by split or limit."""

    row: int
