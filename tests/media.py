"""Generated videos whose frames carry their own number, so a test can say which frame came back."""

from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import VideoReformatter

GRID = 4  # a frame's number is 16 black or white squares, in the middle where a centre crop keeps them


def _cells(height, width):
    cell = min(height, width) // (GRID + 2)
    top, left = (height - GRID * cell) // 2, (width - GRID * cell) // 2
    return [(top + bit // GRID * cell, left + bit % GRID * cell, cell) for bit in range(GRID * GRID)]


def paint(number, width=128, height=96):
    """An RGB frame that shows `number` on a moving, coloured background."""
    y, x = np.ogrid[:height, :width]
    frame = np.empty((height, width, 3), np.uint8)
    frame[..., 0] = 128 + 80 * np.sin((x + 2 * number) / 9)
    frame[..., 1] = 128 + 80 * np.sin((y - number) / 7)
    frame[..., 2] = (128 + 80 * np.sin((np.arange(width + height) + 3 * number) / 13))[x + y]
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
    scaler = VideoReformatter()
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=Fraction(fps), options=options)
        stream.width, stream.height = size
        stream.pix_fmt = "yuv420p"
        stream.thread_count = 1
        for index, tick in enumerate(range(frames) if ticks is None else ticks):
            frame = av.VideoFrame.from_ndarray(paint(first + index, *size), format="rgb24")
            frame = scaler.reformat(frame, format="yuv420p", threads=1)
            frame.pts, frame.time_base = int(tick), 1 / Fraction(fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def rewrite_packets(source, target, change):
    """Copy an H.264 or HEVC MP4, with `change(frame number, NAL units)` giving each packet's new units."""
    with av.open(str(source)) as old, av.open(str(target), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        packets = [packet for packet in old.demux() if packet.size]
        times = sorted(packet.pts for packet in packets)
        for packet in packets:
            data, units = bytes(packet), []
            while data:
                end = 4 + int.from_bytes(data[:4])
                units, data = [*units, data[4:end]], data[end:]
            units = change(times.index(packet.pts), units)
            copy = av.Packet(b"".join(len(unit).to_bytes(4) + unit for unit in units))
            for name in ("pts", "dts", "duration", "time_base", "is_keyframe"):
                setattr(copy, name, getattr(packet, name))
            copy.stream = stream
            new.mux(copy)
    return target


def mutated(data, rng, start=0, end=None):
    """The bytes with a few of those between `start` and `end` changed, zeroed or removed."""
    data, at = bytearray(data), rng.randrange(start, end or len(data))
    kind, count = rng.randrange(5), rng.choice([1, 2, 8, 40])
    if kind < 2:
        data[at] ^= 1 << rng.randrange(8)
    else:
        data[at : at + count] = [rng.randbytes(count), bytes(count), b""][kind - 2]
    return bytes(data)


def psnr(a, b):
    error = np.mean((np.asarray(a, np.float64) - np.asarray(b, np.float64)) ** 2)
    return float("inf") if error == 0 else 10 * np.log10(255**2 / error)
