"""Saving uint8 RGB frames as MP4 or GIF."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, Interpolation
from PIL import Image

_MP4_CLOCK = 120_000  # ticks a second; whole for 24, 25, 30 and 60 fps and their NTSC neighbours
_GIF_CLOCK = 100
_GIF_SHORTEST = 2  # browsers show a frame of one tick for ten


def write_mp4(path: Path, frames: np.ndarray, timestamps: Sequence[float], fps: float) -> None:
    height, width = frames.shape[1:3]
    pixel_format = "yuv444p" if height % 2 or width % 2 else "yuv420p"  # 4:2:0 cannot hold an odd size
    rate, tick = Fraction(fps).limit_denominator(1001), Fraction(1, _MP4_CLOCK)
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=rate, options={"crf": "17"})
        stream.width, stream.height, stream.pix_fmt = width, height, pixel_format
        codec = stream.codec_context
        codec.time_base = tick
        # Untagged, players guess the matrix from the picture's size.
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        for index, start, _ in _schedule(timestamps, fps, _MP4_CLOCK, shortest=1):
            frame = av.VideoFrame.from_ndarray(frames[index], format="rgb24").reformat(
                format=pixel_format,
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                interpolation=Interpolation.BICUBIC | Interpolation.ACCURATE_RND,
            )
            frame.pts, frame.time_base = start, tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_gif(path: Path, frames: np.ndarray, timestamps: Sequence[float], fps: float) -> None:
    schedule = _schedule(timestamps, fps, _GIF_CLOCK, shortest=_GIF_SHORTEST)
    first, *others = (Image.fromarray(frames[index]) for index, _, _ in schedule)
    durations = [ticks * 1000 // _GIF_CLOCK for _, _, ticks in schedule]
    first.save(path, "GIF", save_all=True, append_images=others, duration=durations, loop=0)


WRITERS: dict[str, Callable[[Path, np.ndarray, Sequence[float], float], None]] = {
    ".mp4": write_mp4,
    ".gif": write_gif,
}


def _schedule(
    timestamps: Sequence[float], fps: float, clock: int, shortest: int
) -> list[tuple[int, int, int]]:
    """Index, start and length in ticks of each frame that the format can show. Rounding does not add up."""
    indices, starts = [0], [0]
    for index, time in enumerate(timestamps):
        start = round((time - timestamps[0]) * clock)
        if start - starts[-1] >= shortest:
            indices.append(index)
            starts.append(start)
    end = round((timestamps[-1] - timestamps[0] + 1 / fps) * clock)
    lengths = np.diff([*starts, max(end, starts[-1] + shortest)]).tolist()
    return list(zip(indices, starts, lengths, strict=True))
