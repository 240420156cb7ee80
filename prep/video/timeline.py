"""What `VideoClips` remembers of one video, and resampling it in whole numbers."""

import zlib
from base64 import b64decode, b64encode
from fractions import Fraction
from math import ceil, floor
from typing import NamedTuple, Self

import numpy as np

from prep.video.index.frame_index import FrameIndex, Ints


class Timeline(NamedTuple):
    frames: int = 0
    fps: float | None = None
    tick: tuple[int, int] = (1, 1)  # in seconds, as a fraction
    steps: str = ""  # each frame's length in ticks, compressed: most videos need a few bytes
    size: tuple[int, int] | None = None  # height and width; unknown where the times are only assumed
    error: str = ""

    @classmethod
    def of(cls, index: FrameIndex, fps: float, size: tuple[int, int]) -> Self:
        steps = np.diff(index.ticks, append=index.end)
        return cls(len(index), fps, index.time_base.as_integer_ratio(), _pack(steps), size)

    @classmethod
    def even(cls, frames: int, fps: float | None) -> Self:
        tick = 1 / Fraction(fps or 1).limit_denominator(1001)
        return cls(frames, fps, tick.as_integer_ratio(), _pack(np.ones(frames, np.int64)))

    def seconds(self, first: int, last: int) -> tuple[float, float]:
        """When one frame appears, and when another leaves."""
        ticks, tick = self._ticks(), Fraction(*self.tick)
        return float(int(ticks[first]) * tick), float(int(ticks[last + 1]) * tick)

    def resample(self, frame_rate: float | None) -> Ints:
        """The frame on screen at each multiple of 1 / `frame_rate`."""
        if frame_rate is None or not self.frames:
            return np.arange(self.frames)
        ticks, rate = self._ticks(), Fraction(float(frame_rate)).limit_denominator(1001)
        stride = 1 / rate / Fraction(*self.tick)
        # As many as torchvision makes, which counts a last partial interval only at a whole ratio.
        ratio = Fraction(self.fps or 1).limit_denominator(10**6) / rate
        count = (ceil if ratio.denominator == 1 else floor)(self.frames / ratio)
        numbers = np.arange(min(count, ceil(int(ticks[-1]) / stride)))
        # Matroska stores 2/30 s as 67 ms. Where times were rounded like that, ours are rounded too.
        rounded = np.ptp(np.diff(ticks)) > 0 and Fraction(*self.tick) <= Fraction(1, 600)
        whole, rest = divmod(stride.numerator, stride.denominator)
        times = numbers * whole + (numbers * rest + rounded * (stride.denominator // 2)) // stride.denominator
        return ticks[:-1].searchsorted(times, "right") - 1

    def _ticks(self) -> Ints:
        return np.cumsum(np.frombuffer(bytes(8) + zlib.decompress(b64decode(self.steps)), "<i8"))


def _pack(steps: Ints) -> str:
    return b64encode(zlib.compress(steps.astype("<i8").tobytes())).decode()
