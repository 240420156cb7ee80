"""The small values that pass between the stages of a build."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from prep.errors import Reason

STILL_SUFFIXES = frozenset({".avif", ".bmp", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
VIDEO_SUFFIXES = frozenset({
    ".3gp", ".avi", ".flv", ".gif", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf",
    ".ogv", ".ts", ".vob", ".webm", ".wmv",
})  # fmt: skip


class Record(NamedTuple):
    """One row: a caption for a span of one piece of media."""

    row: int
    source: str  # as the manifest gives it
    path: str  # where the media is: an absolute path or a URL
    caption: str
    start: float | None = None  # None is the start of the video
    end: float | None = None  # None is its end
    extra: str = "{}"  # the row's other columns, as JSON
    member: tuple[int, int] | None = None  # byte offset and size, when `path` is a tar that holds the media


class Rejection(NamedTuple):
    """One line of `rejected.jsonl`."""

    row: int
    source: str
    start: float | None
    end: float | None
    reason: Reason
    message: str


class Unselected(NamedTuple):
    """A row left out on purpose, by split or limit."""

    row: int


class Span(NamedTuple):
    """The part of a video that one sample is taken from."""

    start: float | None = None
    end: float | None = None
    key: str = ""  # the sample's key, which seeds `random` sampling


@dataclass(frozen=True, slots=True)
class Clip:
    """The frames chosen from one span, fitted to the recipe's size."""

    pixels: Any  # uint8 RGB [T, S, S, 3]: a NumPy array, or a torch tensor when decoded on a GPU
    frame_indices: tuple[int, ...]
    timestamps: tuple[float, ...]
    synthetic: tuple[bool, ...]
    start: float  # the span after clamping; a still has start, end and fps of 0
    end: float
    fps: float
    width: int  # of the source, as displayed
    height: int
    cpu_fallback: bool = False  # a GPU was asked for, and its decoder did not take the file
