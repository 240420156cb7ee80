"""The kinds of failure, and the stable codes of `rejected.jsonl`."""

from collections.abc import Collection
from enum import StrEnum


class Reason(StrEnum):
    """Why a row was rejected. The values are part of the dataset format."""

    MALFORMED_ROW = "malformed_row"
    EMPTY_CAPTION = "empty_caption"
    BAD_SPAN = "bad_span"
    SPAN_OUTSIDE = "span_outside"
    TOO_LARGE = "too_large"

    MISSING = "missing"
    UNREADABLE = "unreadable"
    EMPTY_FILE = "empty_file"
    NOT_MEDIA = "not_media"
    NO_VIDEO = "no_video"
    UNSUPPORTED = "unsupported"
    TRUNCATED = "truncated"
    DAMAGED = "damaged"

    TIMEOUT = "timeout"
    CRASHED = "crashed"
    OUT_OF_MEMORY = "out_of_memory"
    NEEDS_DOWNLOAD = "needs_download"
    DOWNLOAD_FAILED = "download_failed"
    OPTED_OUT = "opted_out"
    NEEDS_FRAMES = "needs_frames"

    FILTER_DURATION = "filter_duration"
    FILTER_RESOLUTION = "filter_resolution"
    FILTER_ASPECT = "filter_aspect"
    FILTER_FPS = "filter_fps"
    FILTER_CAPTION = "filter_caption"


class PrepError(Exception):
    """Any failure that `prep` explains itself. The command prints its message alone and exits 1."""


class UsageError(PrepError, ValueError):
    """A wrong argument, column, recipe or tokenizer. The command exits 2."""


class DatasetError(PrepError):
    """A built dataset is damaged or incomplete."""


class MediaError(PrepError):
    """One file, or one span of it, cannot be used. A build rejects its rows and goes on."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message


def require_choice(name: str, value: object, allowed: Collection[object]) -> None:
    if value not in allowed:
        raise UsageError(f"{name} is {value!r}; it must be one of {', '.join(map(str, allowed))}")
