"""A task of a build: one piece of media, and the samples to be made from it."""

import json
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import msgspec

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
    slack: float = 0  # these two are as in `Span`
    cut_in: str | None = None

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

    def clips(self, spans: Iterable[Span]) -> list["PlannedSample"]:
        """Those that cutting found in its span."""
        return [
            self._replace(start=one.start, end=one.end, clip=n, cut_in=one.cut_in)
            for n, one in enumerate(spans)
        ]

    def records(self, media: MediaRef) -> list[Record]:
        (source, start, end), rest = self[:3], (self.clip, self.cut_from, self.slack, self.cut_in)
        return [
            Record(row, source, media, text, start, end, extra, *rest)
            for row, text, extra in zip(self.rows, self.captions, self.extra, strict=True)
        ]

    def rejections(self, media: MediaRef, error: MediaError) -> list[Rejection]:
        message, identity = f"{media}: {error.message}", getattr(error, "identity", None)
        return [
            Rejection(one.row, *self[:3], error.reason, message, one, identity) for one in self.records(media)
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


def stored_lines(records: list[Record]) -> bytes:
    """A line of JSON for each, which `tasks_of` takes."""
    rows = [(*one[:2], one.media.stored(), *one[3:]) if one.media.member else one for one in records]
    try:
        return msgspec.json.Encoder().encode_lines(rows)
    except (UnicodeError, TypeError):  # a name in an archive need not be UTF-8, nor a time a plain float
        return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def load_json(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        return json.loads(data)


def tasks_of(
    rows: Iterable[list[Any]], positions: Iterable[int], stills_only: bool, uncut: int | None = 0
) -> list[MediaTask]:
    """From stored rows, and the position of each one's sample. A row that is no clip gets `uncut` as one."""
    tasks: list[MediaTask] = []
    last_media = last_position = None
    for stored, position in zip(rows, positions, strict=True):
        row, source, media, caption, start, end, extra, clip, cut_from, *rest = stored
        if media != last_media:
            tasks.append(MediaTask(MediaRef.restore(*media), []))
        if position != last_position:
            clip = uncut if clip is None else clip
            fields: Any = clip, position, cut_from, stills_only, False, None, *rest
            sample = PlannedSample(source, start, end, [], [], [], *fields)
            tasks[-1].items.append(sample)
        sample.rows.append(row)
        sample.captions.append(caption)
        sample.extra.append(extra)
        last_media, last_position = media, position
    return tasks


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
