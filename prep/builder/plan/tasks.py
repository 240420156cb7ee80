"""A task of a build: one piece of media, and the samples to be made from it."""

from typing import Any, Literal, NamedTuple

from prep.dataset.table import SampleRow
from prep.dataset.tar import sample_key
from prep.engines.engine import Done
from prep.errors import MediaError, Reason
from prep.manifest.rows import Record, Rejection
from prep.media.identity import Identity
from prep.media.ref import MediaRef
from prep.values import Span

FALLBACK = "cpu_fallback: "  # among counts, this goes before each reason


class PlannedSample(NamedTuple):
    """The rows that share one span of one piece of media."""

    source: str
    start: float | None
    end: float | None
    rows: list[int]
    captions: list[str]  # empty text for a row without one
    extra: list[str]
    clip: int | None = 0  # None while the span waits to be cut into clips
    position: int = -1  # shard number * shard size + place in the shard
    cut_from: str | None = None
    stills_only: bool = False  # the dataset has one frame a sample because its media were taken for stills
    before_ids: bool = False  # an early release planned it: it gets no ids, and counts from the first picture
    asks: Literal["identity", "kind"] | None = None  # all that is wanted, in place of the sample
    slack: float = 0  # as in `Span`

    @property
    def step(self) -> str:
        """What a worker does for it. The samples of a task agree in this."""
        return self.asks or ("cut" if self.clip is None else "build")

    @property
    def key(self) -> str:
        return sample_key(self.rows[0], self.clip or 0)

    @property
    def span(self) -> Span:
        return Span(self.start, self.end, self.key, self.before_ids, self.slack)

    def rejections(self, media: MediaRef, error: MediaError) -> list[Rejection]:
        source, start, end = self[:3]
        message, identity = f"{media}: {error.message}", getattr(error, "identity", None)
        records = (
            Record(row, source, media, text, start, end, extra, self.clip, self.cut_from, self.slack)
            for row, text, extra in zip(self.rows, self.captions, self.extra, strict=True)
        )
        return [
            Rejection(one.row, source, start, end, error.reason, message, one, identity) for one in records
        ]


class MediaTask(NamedTuple):
    subject: MediaRef
    items: list[PlannedSample]
    content: str | bytes | None = None  # a file or the bytes, where the driver has fetched the media
    threads: int = 1

    def failed(self, error: MediaError) -> Done:
        return Done((self, sample, error) for sample in self.items)

    def stored(self) -> list[Any]:
        return [*self.subject.stored(), self.items]

    @classmethod
    def restore(cls, stored: list[Any]) -> "MediaTask":
        location, member, samples = stored
        return cls(MediaRef.restore(location, member), [PlannedSample(*sample) for sample in samples])


class BuiltSample(NamedTuple):
    packed: bytes
    row: SampleRow
    counts: dict[str, int]  # this sample's share of the dataset's `Counts`
    identity: Identity | None = None


class Unusable(MediaError):
    """The failure of media that could be read. An append passes over the same media, and takes any other."""

    def __init__(self, reason: Reason, message: str, identity: Identity | None = None) -> None:
        super().__init__(reason, message)
        self.identity = identity


def stored_error(error: MediaError) -> dict[str, Any]:
    return {"reason": error.reason, "message": error.message, "identity": getattr(error, "identity", None)}


def restore_error(stored: dict[str, Any]) -> MediaError:
    identity = stored["identity"] and Identity(*stored["identity"])
    return Unusable(Reason(stored["reason"]), stored["message"], identity)


def sample_counts(of_text: dict[str, int], cpu_fallback: str = "") -> dict[str, int]:
    """One sample's share of the dataset's `Counts`. `cpu_fallback` says why it left the GPU."""
    counts = of_text | {"uncaptioned": int(not of_text["captions"]), "cpu_fallbacks": int(bool(cpu_fallback))}
    return counts | {FALLBACK + cpu_fallback: 1} if cpu_fallback else counts
