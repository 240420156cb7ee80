"""Generated videos whose frames carry their own number, so a test can say which frame came back."""

from fractions import Fraction

import av
import numpy as np

GRID = 4  # a frame's number is 16 black or white squares, in the middle where a centre crop keeps them


def _cells(height, width):
    cell = min(height, width) // (GRID + 2)
    top, left = (height - GRID * cell) // 2, (width - GRID * cell) // 2
    return [(top + bit // GRID * cell, left + bit % GRID * cell, cell) for bit in range(GRID * GRID)]


def paint(number, width=128, height=96):
    """An RGB frame that shows `number` on a moving, coloured background."""
    y, x = np.mgrid[:height, :width]
    waves = [np.sin((x + 2 * number) / 9), np.sin((y - number) / 7), np.sin((x + y + 3 * number) / 13)]
    frame = (128 + 80 * np.stack(waves, axis=-1)).astype(np.uint8)
    for bit, (top, left, cell) in enumerate(_cells(height, width)):
        frame[top : top + cell, left : left + cell] = 235 if number >> bit & 1 else 20
    return frame


def read_number(frame):
    """The number in an HWC uint8 frame from `paint`, also after a resize or a centre crop."""
    frame = np.asarray(frame)
    cells = _cells(*frame.shape[:2])
    return sum(int(frame[y + c // 2, x + c // 2].mean() > 128) << bit for bit, (y, x, c) in enumerate(cells))


def write_video(
    path, frames=48, *, fps=24, size=(128, 96), codec="libx264", options=None, first=0, ticks=None
):
    """Encode frames numbered from `first`. `ticks` gives each frame's time in units of 1/fps."""
    if options is None:
        options = {"g": "12", "preset": "veryfast"} if codec == "libx264" else {}
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=Fraction(fps), options=options)
        stream.width, stream.height = size
        stream.pix_fmt = "yuv420p"
        stream.thread_count = 1
        for index, tick in enumerate(range(frames) if ticks is None else ticks):
            frame = av.VideoFrame.from_ndarray(paint(first + index, *size), format="rgb24")
            frame.pts, frame.time_base = int(tick), 1 / Fraction(fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def psnr(a, b):
    error = np.mean((np.asarray(a, np.float64) - np.asarray(b, np.float64)) ** 2)
    return float("inf") if error == 0 else 10 * np.log10(255**2 / error)
