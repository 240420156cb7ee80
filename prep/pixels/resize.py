"""Pillow's resize of 8-bit RGB, in loops that the compiler turns into vector instructions.

Pillow scales across and then down, with integer weights, and rounds to bytes in between. Sums of integers do
not depend on their order, so the bytes are the same, in two fifths of the time. torch's resize is
quicker still, but gives other bytes.
"""

import numpy as np
from numba import types

from prep.pixels.compiled import kernel
from prep.pixels.geometry import Box, Size

_BITS = 22  # of a weight, after the binary point
_STRIP = 64  # rows that are scaled across together; they stay in the processor's cache
_LINES = types.Array(types.uint8, 2, "C")
_SOURCE = _LINES.copy(readonly=True)


def scale_and_crop(
    pixels: np.ndarray, size: Size, visible: Box, interpolation: str, extent: tuple[float, float]
) -> np.ndarray:
    """`image.resize(size, box=(0, 0, *extent)).crop(visible)`, for an image as a `[H, W, 3]` array."""
    (height, width, _), cubic = pixels.shape, interpolation == "bicubic"
    columns, across = _weights(width, extent[0], size[0], *visible[0::2], cubic)
    rows, down = _weights(height, extent[1], size[1], *visible[1::2], cubic)
    left, top, right, bottom = columns[0, 0], rows[0, 0], columns[-1, 1], rows[-1, 1]
    source = pixels.reshape(height, -1)[top:bottom]
    # Scaling across is scaling down with the picture on its side, where neighbours share their weights.
    sideways, scaled = (np.empty((count, 3 * _STRIP), np.uint8) for count in (right - left, len(columns)))
    narrow, out = (np.empty((count, 3 * len(columns)), np.uint8) for count in (len(source), len(rows)))
    for start in range(0, len(source), _STRIP):
        _transpose(source[start : start + _STRIP], left, sideways)
        _mix(sideways, columns, across, scaled)
        _transpose(scaled, 0, narrow[start : start + _STRIP])
    _mix(narrow, rows, down, out)
    return out.reshape(len(rows), -1, 3)


@kernel(types.int64, types.float64, types.int64, types.int64, types.int64, types.boolean)
def _weights(
    length: int, extent: float, scaled: int, first: int, stop: int, cubic: bool
) -> tuple[np.ndarray, np.ndarray]:
    """For each scaled line from `first` to `stop`: its range of source lines, and their weights.

    The floating-point steps are in Pillow's order, since their rounding decides the integers.
    """
    step = extent / scaled
    stretch = max(step, 1.0)
    reach = (2.0 if cubic else 1.0) * stretch
    taps = 2 * int(reach) + 5  # with room for the zeros that fill up the last three
    ranges, weights = np.empty((stop - first, 2), np.int32), np.empty((stop - first, taps), np.int32)
    shares = np.empty(taps)
    for line in range(stop - first):
        centre = (first + line + 0.5) * step
        low, high = max(int(centre - reach + 0.5), 0), min(int(centre + reach + 0.5), length)
        ranges[line, 0], ranges[line, 1], total = low, high, 0.0
        for tap in range(taps):
            x = abs((low + tap - centre + 0.5) * (1.0 / stretch))
            if low + tap >= high or x >= (2 if cubic else 1):
                shares[tap] = 0
            elif cubic:
                shares[tap] = (1.5 * x - 2.5) * x * x + 1 if x < 1 else (((x - 5) * x + 8) * x - 4) * -0.5
            else:
                shares[tap] = 1 - x
            total += shares[tap]
        for tap in range(taps):
            share = shares[tap] / total
            weights[line, tap] = int(share * (1 << _BITS) + (0.5 if share >= 0 else -0.5))
    return ranges, weights


@kernel(_SOURCE, types.uint64, _LINES)
def _transpose(source: np.ndarray, left: int, out: np.ndarray) -> None:
    """Fill the lines of `out` with the columns from `left` on. Unsigned indices need no test for a sign."""
    for column in range(len(out)):
        x = np.uint64(3 * (left + np.uint64(column)))
        for row in range(len(source)):
            for channel in range(3):
                out[column, np.uint64(3 * row + channel)] = source[row, x + np.uint64(channel)]


@kernel(_SOURCE, types.int32[:, ::1], types.int32[:, ::1], _LINES)
def _mix(lines: np.ndarray, ranges: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Each line of `out` as a weighted sum of `lines`, which begin with the first one that is needed."""
    sums, last = np.empty(out.shape[1], np.int32), len(lines) - 1
    for line in range(len(out)):
        for x in range(len(sums)):
            sums[x] = 1 << _BITS - 1
        low = ranges[line, 0] - ranges[0, 0]
        for tap in range(0, ranges[line, 1] - ranges[line, 0], 3):
            a, b, c = low + tap, min(low + tap + 1, last), min(low + tap + 2, last)
            p, q, r = weights[line, tap], weights[line, tap + 1], weights[line, tap + 2]
            for x in range(len(sums)):
                sums[x] += p * lines[a, x] + q * lines[b, x] + r * lines[c, x]
        for x in range(len(sums)):
            out[line, x] = min(max(np.int32(sums[x] >> _BITS), np.int32(0)), np.int32(255))
