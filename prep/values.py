"""The small values that pass between the stages of a build."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from prep.errors import UsageError

STILL_SUFFIXES = frozenset({
    ".avif", ".bmp", ".heic", ".heif", ".hif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp",
})  # fmt: skip
# One of these counts only where no usual file has its stem. Those that nothing decodes are rejected.
RARE_STILL_SUFFIXES = frozenset({
    ".arw", ".cr2", ".cr3", ".dcm", ".dds", ".dng", ".exr", ".hdr", ".j2k", ".jp2", ".jpe", ".jpx", ".jxl",
    ".mpo", ".nef", ".orf", ".pbm", ".pcx", ".pfm", ".pgm", ".pnm", ".ppm", ".psd", ".qoi", ".raf", ".ras",
    ".rw2", ".sgi", ".svg", ".tga",
})  # fmt: skip
VIDEO_SUFFIXES = frozenset({
    ".3gp", ".apng", ".avi", ".avifs", ".flv", ".gif", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg",
    ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv",
})  # fmt: skip


class Span(NamedTuple):
    """The part of a video that one sample is taken from."""

    start: float | None = None
    end: float | None = None
    key: str = ""  # the sample's key, which seeds `random` sampling
    # Times count as a player's do. Those of released plans count from the first picture.
    from_first_picture: bool = False
    slack: float = 0  # seconds by which its end may lie past the video's, when times count in chunks
    cut_in: str | None = None  # for a clip, the media id of the file in which it was found


class Yuv(NamedTuple):
    """A picture as a video encoder takes it: 4:2:0 in limited range."""

    planes: Any  # uint8 [H * 3 / 2, W]
    matrix: int  # FFmpeg's number for BT.709 or BT.601


class Sound(NamedTuple):
    samples: Any  # float32 [channels, samples], with one or two channels
    rate: int


@dataclass(frozen=True, slots=True)
class Clip:
    """The frames chosen from one span, fitted to the recipe's size."""

    pixels: Any  # uint8 RGB [T, H, W, 3]: a NumPy array, or a torch tensor when decoded on a GPU
    frame_indices: tuple[int, ...]
    timestamps: tuple[float, ...]
    synthetic: tuple[bool, ...]
    start: float  # the span after clamping; a still has start, end and fps of 0
    end: float
    fps: float
    width: int  # of the source, as displayed
    height: int
    cpu_fallback: str = ""  # why a GPU that was asked for did not decode it, in few words that name no file
    # For a stored clip, every frame, as `Yuv` or as RGB. `pixels` then has only a few of them, to measure.
    footage: tuple[Any, ...] = ()
    sound: Sound | None = None  # of the whole span

    @property
    def host_pixels(self) -> Any:
        """`pixels` as a NumPy array."""
        return self.pixels.cpu().numpy() if hasattr(self.pixels, "cpu") else self.pixels


class Part(NamedTuple):
    """One of `of` processes that share a piece of work."""

    number: int = 0
    of: int = 1

    @classmethod
    def parse(cls, text: str) -> "Part":
        """N/N is 0/N, so a job array may count from 0 or from 1."""
        match = re.fullmatch(r"(\d+)/([1-9]\d*)", text)
        if not match or int(match[1]) > int(match[2]):
            raise UsageError(f"part is {text!r}; it must be I/N, with I from 0 to N-1 or from 1 to N")
        return cls(int(match[1]) % int(match[2]), int(match[2]))

    def share(self, items: range) -> range:
        """Adjacent items, so that few videos are decoded by two parts."""
        return items[len(items) * self.number // self.of : len(items) * (self.number + 1) // self.of]
