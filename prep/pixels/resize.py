"""Resizing 8-bit RGB in vector instructions, to the very bytes of Pillow or of torch.

Both scale across and then down, with integer weights, and round to bytes in between. They differ only in how
finely they round the weights. Sums of integers do not depend on their order, so ours may be taken in any.
No library that is as quick gives Pillow's bytes, on which stored checksums and models' own processors rest.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from prep.pixels.compiled import kernel, picked
from prep.pixels.geometry import Box, Size

_BITS = 22  # of a weight, after the binary point
_LOW = 11  # A weight is multiplied in two parts, since processors are quickest at products of 16 bits.
_SIDE = 16  # bytes a side of a square that is transposed
_LANES = 32  # bytes that are mixed together
_LINES = types.Array(types.uint8, 2, "C")
_STARTS, _WEIGHTS = types.int32[::1], types.int16[:, :, :, ::1]

# For each scaled line: its first source line, and weights by pair of source lines, part and line of the pair.
_Taps = tuple[np.ndarray, np.ndarray]


def scale_and_crop(
    pixels: np.ndarray, size: Size, visible: Box, interpolation: str, extent: tuple[float, float]
) -> np.ndarray:
    """Pillow's `image.resize(size, box=(0, 0, *extent)).crop(visible)`, for a `[H, W, 3]` array."""
    (height, width, _), cubic = pixels.shape, interpolation == "bicubic"
    across = _taps(width, extent[0], size[0], *visible[0::2], cubic, False)
    return _scaled(pixels, 0, 0, across, _taps(height, extent[1], size[1], *visible[1::2], cubic, False))


def crop_and_scale(pixels: np.ndarray, rows: slice, columns: slice, side: int) -> np.ndarray:
    """torchvision's `resized_crop` to a square, for a `[H, W, 3]` array."""
    width, height = columns.stop - columns.start, rows.stop - rows.start
    across, down = (_taps(length, length, side, 0, side, False, True) for length in (width, height))
    return _scaled(pixels, columns.start, rows.start, across, down)


def _scaled(pixels: np.ndarray, left: int, top: int, across: _Taps, down: _Taps) -> np.ndarray:
    if min(pixels.shape[:2]) < _LANES:
        pixels = np.pad(pixels, [(0, _LANES), (0, _LANES), (0, 0)])
    height, width = len(down[0]), len(across[0])
    out = _scale(np.ascontiguousarray(pixels).reshape(len(pixels), -1), left, top, *across, *down)
    return out[:, : 3 * width].reshape(height, width, 3)


@lru_cache(256)
@kernel(types.int64, types.float64, types.int64, types.int64, types.int64, types.boolean, types.boolean)
def _taps(length: int, extent: float, scaled: int, first: int, stop: int, cubic: bool, coarse: bool) -> _Taps:
    """For the scaled lines from `first` to `stop`. torch's weights are `coarse`: the largest has 15 bits.

    The floating-point steps are in Pillow's order, since their rounding decides the integers.
    """
    step = extent / scaled
    stretch = max(step, 1.0)
    reach = (2.0 if cubic else 1.0) * stretch
    starts, shares = np.empty(stop - first, np.int32), np.zeros((stop - first, 2 * int(reach) + 4))
    most, largest = 0, 0.0
    for line in range(stop - first):
        centre = (first + line + 0.5) * step
        low, high = max(int(centre - reach + 0.5), 0), min(int(centre + reach + 0.5), length)
        starts[line], most, total = low, max(most, high - low), 0.0
        for tap in range(high - low):
            x = abs((low + tap - centre + 0.5) * (1.0 / stretch))
            if x < 1:
                shares[line, tap] = (1.5 * x - 2.5) * x * x + 1 if cubic else 1 - x
            elif cubic and x < 2:
                shares[line, tap] = (((x - 5) * x + 8) * x - 4) * -0.5
            total += shares[line, tap]
        for tap in range(high - low):
            shares[line, tap] /= total
            largest = max(largest, shares[line, tap])
    bits = _BITS
    while coarse and int(0.5 + largest * (1 << bits)) >= 1 << 15:
        bits -= 1
    weights = np.empty((stop - first, (most + 1) // 2, 2, 2), np.int16)
    for line in range(stop - first):
        for tap in range(2 * weights.shape[1]):
            share = shares[line, tap]
            weight = int(share * (1 << bits) + (0.5 if share >= 0 else -0.5)) << (_BITS - bits)
            weights[line, tap // 2, 0, tap % 2] = weight >> _LOW
            weights[line, tap // 2, 1, tap % 2] = weight & (1 << _LOW) - 1
    return starts, weights


def _vector(bits: int, count: int) -> Any:
    return ir.VectorType(ir.IntType(bits), count)


def _at(builder: Any, address: Any, step: Any, number: Any, kind: Any) -> Any:
    return builder.inttoptr(builder.add(address, builder.mul(step, number)), kind.as_pointer())


def _zipped(builder: Any, one: Any, other: Any) -> list[Any]:
    """The bytes of both in turn: of the first half of every 16, and of the second. One instruction each."""
    count = one.type.count
    lanes = np.arange(2 * count).reshape(2, -1, 2, 8).transpose(2, 1, 3, 0).reshape(2, count)
    return [picked(builder, one, other, half) for half in lanes.tolist()]


def _packed(builder: Any, one: Any, other: Any, least: int, most: int) -> Any:
    """Both in lanes of half the width, which undoes the order that `_zipped` made. One instruction."""
    count = 2 * one.type.count
    value = picked(builder, one, other, np.arange(count).reshape(2, 2, -1).swapaxes(0, 1).ravel().tolist())
    for beyond, limit in (("<", value.type([least] * count)), (">", value.type([most] * count))):
        value = builder.select(builder.icmp_signed(beyond, value, limit), limit, value)
    return builder.trunc(value, _vector(one.type.element.width // 2, count))


@intrinsic
def _transpose(_: Any, source: Any, source_step: Any, out: Any, out_step: Any) -> Any:
    """A square of bytes. `source` and `out` are addresses, and a step leads from a line to the next."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        source, out = (
            [_at(builder, first, step, ir.IntType(64)(line), _vector(8, _SIDE)) for line in range(_SIDE)]
            for first, step in (arguments[:2], arguments[2:])
        )
        lines = [builder.load(line, align=1) for line in source]
        for _ in range(4):  # Four perfect shuffles of 16 lines transpose them.
            lines = [half for line in range(8) for half in _zipped(builder, lines[line], lines[line + 8])]
        for line, place in zip(lines, out, strict=True):
            builder.store(line, place, align=1)

    return types.void(*[types.int64] * 4), emit


@intrinsic
def _mix(_: Any, source: Any, step: Any, weights: Any, pairs: Any, out: Any) -> Any:
    """The weighted sum of lines that lie a step apart, taken two at a time."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        (source, step, weights, pairs, out), word, line = arguments, ir.IntType(64), _vector(8, _LANES)
        ints, shorts, products = _vector(32, 8), _vector(16, 16), _vector(32, 16)
        high, low = (
            [cgutils.alloca_once_value(builder, ints([start] * 8)) for _ in range(4)]
            for start in (0, 1 << _BITS - 1)
        )
        with cgutils.for_range(builder, pairs) as loop:
            taps = [builder.add(builder.add(loop.index, loop.index), word(one)) for one in range(2)]
            lines = [builder.load(_at(builder, source, step, tap, line), align=1) for tap in taps]
            quarters = [
                builder.sext(builder.bitcast(quarter, shorts), products)
                for half in _zipped(builder, *lines)
                for quarter in _zipped(builder, half, line(None))
            ]
            for part, sums in zip(taps, (high, low), strict=True):
                pair = builder.load(_at(builder, weights, word(4), part, _vector(32, 1)), align=2)
                pair = builder.sext(builder.bitcast(picked(builder, pair, pair, [0] * 8), shorts), products)
                for quarter, total in zip(quarters, sums, strict=True):
                    both = builder.mul(quarter, pair)  # With the next line, this is one instruction.
                    added = builder.add(*(picked(builder, both, both, range(n, 16, 2)) for n in range(2)))
                    builder.store(builder.add(builder.load(total), added), total)
        values = []
        for upper, lower in zip(high, low, strict=True):
            value = builder.add(builder.shl(builder.load(upper), ints([_LOW] * 8)), builder.load(lower))
            values.append(builder.ashr(value, ints([_BITS] * 8)))
        one, other = (_packed(builder, values[at], values[at + 1], -(2**15), 2**15 - 1) for at in (0, 2))
        builder.store(_packed(builder, one, other, 0, 255), builder.inttoptr(out, line.as_pointer()), align=1)

    return types.void(*[types.int64] * 5), emit


@kernel(_LINES.copy(readonly=True), types.int64, types.int64, _STARTS, _WEIGHTS, _STARTS, _WEIGHTS)
def _scale(
    source: np.ndarray,
    left: int,
    top: int,
    columns: np.ndarray,
    across: np.ndarray,
    rows: np.ndarray,
    down: np.ndarray,
) -> np.ndarray:
    """Scaling across is scaling down with a strip of rows on its side, where neighbours share their weights.

    A square that would overhang `source` moves back. A weight of 0 may fall on the spare lines of a buffer.
    """
    (height, length), wide, tall = source.shape, across.shape[1], down.shape[1]
    width = (3 * len(columns) + _LANES - 1) // _LANES * _LANES
    sideways, scaled = np.empty((length + 6 * wide, _LANES), np.uint8), np.empty((width, _LANES), np.uint8)
    narrow, out = np.empty((height + 2 * tall, width), np.uint8), np.empty((len(rows), width), np.uint8)
    for strip in range(top + rows[0], min(top + rows[-1] + 2 * tall, height), _LANES):
        y = min(strip, height - _LANES)
        for square in range(3 * (left + columns[0]), min(3 * (left + columns[-1] + 2 * wide), length), _SIDE):
            x = min(square, length - _SIDE)
            for half in range(0, _LANES, _SIDE):
                corner = source.ctypes.data + (y + half) * length + x
                _transpose(corner, length, sideways.ctypes.data + x * _LANES + half, _LANES)
        for column in range(len(columns)):
            weights = across.ctypes.data + column * across.strides[0]
            for channel in range(3):
                first = sideways.ctypes.data + (3 * (left + columns[column]) + channel) * _LANES
                _mix(first, 3 * _LANES, weights, wide, scaled.ctypes.data + (3 * column + channel) * _LANES)
        for x in range(0, width, _SIDE):
            for half in range(0, _LANES, _SIDE):
                corner = narrow.ctypes.data + (y + half) * width + x
                _transpose(scaled.ctypes.data + x * _LANES + half, _LANES, corner, width)
    for row in range(len(rows)):
        first, weights = (
            narrow.ctypes.data + (top + rows[row]) * width,
            down.ctypes.data + row * down.strides[0],
        )
        for x in range(0, width, _LANES):
            _mix(first + x, width, weights, tall, out.ctypes.data + row * width + x)
    return out
