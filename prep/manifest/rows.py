"""What becomes of each numbered row of a manifest."""

from typing import Any, NamedTuple

from prep.errors import Reason
from prep.media.ref import MediaRef
from prep.media.tar import TarMember

# These reasons lie in the circumstances, not in the row or its media, so another try can succeed.
_PASSING = frozenset({
    Reason.MISSING, Reason.UNREADABLE, Reason.TIMEOUT, Reason.CRASHED, Reason.OUT_OF_MEMORY,
    Reason.NEEDS_DOWNLOAD, Reason.DOWNLOAD_FAILED, Reason.OPTED_OUT,
})  # fmt: skip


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


class Rejection(NamedTuple):
    """A row that is not in the dataset, and why."""

    row: int
    source: str
    start: float | None
    end: float | None
    reason: Reason
    message: str
    record: Record | None = None  # what to try again, when it was the media that failed

    @property
    def can_pass(self) -> bool:
        if self.reason in (Reason.TRUNCATED, Reason.DAMAGED) and self.record:
            # An archive can be downloaded again. Plans of version 1, whose members have no name, say not.
            member = self.record.media.member
            return bool(member.name) if isinstance(member, TarMember) else member is not None
        return self.reason in _PASSING

    def listed(self) -> dict[str, Any]:
        """Its line of `rejected.jsonl`."""
        return dict(zip(self._fields[:-1], self, strict=False))

    def stored(self) -> list[Any]:
        """Its form in a plan or a receipt."""
        record = self.record
        return [*self[:-1], record and [*record.media.stored(), record.caption, record.extra, record.clip]]

    @classmethod
    def restore(cls, stored: list[Any]) -> list["Rejection"]:
        """Version 1 stored all the rows of a sample as one value, so this gives a list."""
        if isinstance(stored[0], str):
            location, member, (source, start, end, rows, captions, extras, clip, _), reason, message, _ = (
                stored
            )
            retries: Any = ([location, member, *texts, clip] for texts in zip(captions, extras, strict=True))
            each = ([row, source, start, end, reason, message, next(retries, None)] for row in rows)
            return [rejection for one in each for rejection in cls.restore(one)]
        row, source, start, end, reason, message, retry = stored
        record = retry and Record(row, source, MediaRef.restore(*retry[:2]), retry[2], start, end, *retry[3:])
        return [cls(row, source, start, end, Reason(reason), message, record)]


class Unselected(NamedTuple):
    """A row left out on purpose, by split or limit."""

    row: int
