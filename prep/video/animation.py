"""Animated WebP, PNG and AVIF files, which Pillow decodes, read as videos."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from fractions import Fraction
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np
from av import VideoFrame

from prep.errors import MediaError, Reason
from prep.pixels.colour import to_rgb
from prep.pixels.image_files import explained, open_image
from prep.pixels.stills import upright
from prep.video.index.frame_index import FOREVER, FrameIndex
from prep.video.media_file import MediaFile

T = TypeVar("T")

MAX_ANIMATION_FRAMES = 100_000
MAX_ANIMATION_PIXELS = 2**33  # of all frames together

_CLOCK = 720_000  # ticks a second; whole for milliseconds, and for 24, 30 and 60 frames a second
_UNSTATED_MILLISECONDS = 100  # how long browsers show a frame whose duration is 0


class Animation:
    """It has the methods of `OpenVideo`. Each frame is drawn over the last, so all are decoded in order."""

    codec = "animation"
    pixel_aspect = Fraction(1)
    declared_rate = None
    has_sample_table = False
    fell_back = "animation"

    def __init__(self, source: MediaFile) -> None:
        self._source, self._files = source, ExitStack()
        self._rewind()
        # A PNG may begin with a picture that is only for viewers that cannot animate.
        self._first = int(self._image.info.get("default_image", False))
        self._count = getattr(self._image, "n_frames", 1) - self._first
        width, height = self._image.size
        if self._count > MAX_ANIMATION_FRAMES or self._count * width * height > MAX_ANIMATION_PIXELS:
            self.close()
            limits = f"{MAX_ANIMATION_FRAMES:,} frames and {MAX_ANIMATION_PIXELS:,} pixels in all"
            message = f"the animation has {self._count:,} frames of {width}x{height}; the limits are {limits}"
            raise MediaError(Reason.TOO_LARGE, message)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._files.close()

    @cached_property
    def first_picture(self) -> VideoFrame:
        return self._picture(0)

    def index(self, start: float = 0, until: float | None = None) -> FrameIndex:
        return self._index

    def lead(self, index: FrameIndex) -> int:
        return 0

    @cached_property
    def _index(self) -> FrameIndex:
        ends: list[float] = []
        for frame in range(self._count):
            self._source.beat()
            self._load(frame)
            info = self._image.info
            # AVIF's durations are rounded, so adding them up would drift from its timestamps.
            if self._image.format == "AVIF" and ends and info["timestamp"] > (ends[-2:-1] or [0])[0]:
                ends[-1] = info["timestamp"]
            ends.append((ends[-1] if ends else 0) + (info.get("duration") or _UNSTATED_MILLISECONDS))
        ticks = np.rint(np.array([0, *ends]) * (_CLOCK // 1000)).astype(np.int64)
        frames = np.arange(self._count)
        return FrameIndex(
            time_base=Fraction(1, _CLOCK),
            ticks=ticks[:-1],
            end=int(ticks[-1]),
            packet_of=frames,
            pts=frames,
            size=np.zeros_like(frames),
            last_use=np.full_like(frames, FOREVER),
            entry_of=frames,  # every frame counts as a keyframe, so that no sampling mode repeats the first
            damaged=frames < 0,
        )

    def frames(
        self, index: FrameIndex, wanted: Iterable[int], render: Callable[[Any], T], *, every: bool = False
    ) -> Iterator[tuple[int, T | MediaError]]:
        for frame in sorted(set(wanted)):
            yield frame, render(self._picture(frame))

    def _picture(self, frame: int) -> VideoFrame:
        self._load(frame)
        with explained():
            # The renderer fits a picture with an alpha channel through Pillow, exactly as a still is fitted.
            pixels = np.asarray(to_rgb(upright(self._image)).convert("RGBA"))
        return VideoFrame.from_ndarray(pixels, "rgba")

    def _load(self, frame: int) -> None:
        if self._first + frame < self._image.tell():
            self._rewind()
        with explained():
            self._image.seek(self._first + frame)
            self._image.load()

    def _rewind(self) -> None:
        """Open the file again, because Pillow's own way back keeps parts of a PNG's later frames."""
        self._files.close()
        with explained():
            self._image = open_image(self._files.enter_context(self._source.file()))
