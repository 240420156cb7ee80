"""A camera's JPEG at an eighth of its size, with libjpeg's very pixels.

At that size a block of luma is one pixel, its DC coefficient. libjpeg still decodes the 63 others one by one,
which takes most of its time. This steps over several at once. A file with any flaw is left to libjpeg.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from numba import njit, types

from prep.pixels.compiled import kernel
from prep.pixels.compiled.jpeg_scan import read_scan

_SHORT = 9  # codes of up to this many bits have a table of their own, which stays in the processor's cache
_WINDOW = 13  # bits of luma that are looked up at once
_FLAW = 1 << 40  # a position past the end of any file
_LIMIT = 4000  # with larger coefficients libjpeg overflows, and differently on each processor
# The row and the column of each coefficient, in the order in which a file has them.
_ZIGZAG = np.array(sorted(np.ndindex(8, 8), key=lambda at: (sum(at), at[1 - sum(at) % 2])), np.uint8)
# What each frequency adds to the first half of a block in libjpeg's 2x2 inverse DCT, in 13 bits.
_HALF = np.array([32768, 29692, 0, -10426, 0, 6967, 0, -5906])

_INT, _PLANES = types.int64, types.uint8[:, :, ::1]
_inner = njit(_nrt=False, forceinline=True)  # counting references to arrays would double the time


def decode_eighth(data: bytes) -> np.ndarray | None:
    """RGB `[H, W, 3]`, or None for a file that is unusual or damaged."""
    try:
        scan = read_scan(data)
        codes, steps = _tables(scan.codes)
    except (ValueError, LookupError):
        return None
    (width, height), (across, down) = scan.size, scan.luma_blocks
    columns, rows = -(-width // (8 * across)), -(-height // (8 * down))
    interval, planes = scan.interval or columns * rows, np.empty((3, rows * down, columns * across), np.uint8)
    if len(scan.ends) != -(-columns * rows // interval):
        return None
    tables, scratch = (codes, steps, scan.quantizers), np.zeros((3, 8), np.int64)
    if not _decode(scan.words, scan.ends, interval, across, down, *tables, scratch, planes):
        return None
    _to_rgb(planes, pixels := np.empty((-(-height // 8), -(-width // 8), 3), np.uint8))
    return pixels


@lru_cache(4)
def _tables(tables: tuple[bytes, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Each table's `length << 8 | symbol` by the next `_SHORT` bits and then by the next 16; 0 is no code."""
    codes = np.zeros((len(tables), 1 << 16), np.uint16)
    for number, table in enumerate(tables):
        lengths, symbols = np.arange(1, 17).repeat(list(table[:16])), np.frombuffer(table[16:], np.uint8)
        spans = 1 << 16 - lengths
        if spans.sum() >= 1 << 16 or (number % 2 == 0 and symbols.max() > 15):
            raise ValueError
        codes[number, : spans.sum()] = (lengths << 8 | symbols).astype(np.uint16).repeat(spans)
    _fill_steps(codes[1], steps := np.empty(1 << _WINDOW, np.uint16))
    return np.hstack([codes[:, :: 1 << 16 - _SHORT], codes]), steps


@_inner
def _coefficients(symbol: Any) -> Any:
    """How many an AC symbol stands for: some zeros and one more. The end of a block counts as 64."""
    return (symbol >> 4) + 1 if symbol & 15 or symbol == 0xF0 else 64


@kernel(types.uint16[::1], types.uint16[::1])
def _fill_steps(codes: np.ndarray, steps: np.ndarray) -> None:
    """For each window, `coefficients << 8 | bits` of the symbols whose codes are in it, up to 16 bits."""
    for window in range(len(steps)):
        bits = count = np.int64(0)
        while count < 64:
            code = np.int64(codes[window << 16 - _WINDOW + bits & 0xFFFF])
            after, more = bits + (code >> 8), _coefficients(code & 255)
            if code == 0 or after > _WINDOW or after + (code & 15) > 16 or count + more % 64 > 62:
                break
            bits, count = after + (code & 15), count + more
        steps[window] = (count or 63) << 8 | bits  # 63 fit in no block, so that step is never taken


@_inner
def _peek(words: np.ndarray, at: int) -> Any:
    """The 64 bits from bit `at` on."""
    word, shift, one = np.uint64(at >> 6), np.uint64(at & 63), np.uint64(1)
    return words[word] << shift | words[word + one] >> one >> (np.uint64(63) - shift)


@_inner
def _read(words: np.ndarray, at: int, codes: np.ndarray) -> tuple[Any, Any, Any]:
    """The position after one symbol and its value, the symbol, and the value. The symbol of no code is -1."""
    bits = _peek(words, at)
    code = np.int64(codes[bits >> np.uint64(64 - _SHORT)])
    if code >> 8 > _SHORT:
        code = np.int64(codes[(bits >> np.uint64(48)) + np.uint64(1 << _SHORT)])
    length, size = code >> 8, code & 15
    value = np.int64(bits << np.uint64(length) >> np.uint64(48)) >> 16 - size
    return at + length + size, code & 255 if code else -1, value - (2 * value >> size ^ 1) * ((1 << size) - 1)


@_inner
def _skip_block(words: np.ndarray, at: Any, codes: np.ndarray, steps: np.ndarray) -> int:
    """The position after a block's AC coefficients."""
    count = np.int64(1)
    while count < 64:
        bits = _peek(words, at)
        for _ in range(4):
            step = np.int64(steps[bits >> np.uint64(64 - _WINDOW)])
            # A block that is full has no end symbol, so a step must not pass its last coefficient.
            if count + (step >> 8 & 63) > 63:
                at, symbol, _ = _read(words, at, codes)
                if symbol < 0:
                    return _FLAW
                count += _coefficients(symbol)
                break
            at, count, bits = at + (step & 63), count + (step >> 8), bits << np.uint64(step & 63)
            if count >= 64:
                break
    return at


@_inner
def _sum_block(
    words: np.ndarray, at: int, codes: np.ndarray, quantizers: np.ndarray, mean: int, sums: np.ndarray
) -> int:
    """The same, with the inverse DCT down each column: `sums[0] ± sums[1]` are the block's two halves."""
    for column in range(8):
        sums[0, column] = sums[1, column] = 0
    sums[0, 0], total, count = mean * _HALF[0], abs(mean), 1
    while count < 64:
        at, symbol, value = _read(words, at, codes)
        count += _coefficients(symbol & 255)
        if symbol < 0 or (value and count > 64):
            return _FLAW
        if value:
            place = np.uint64(count - 1)
            row, column, value = _ZIGZAG[place, 0], _ZIGZAG[place, 1], value * quantizers[place]
            sums[np.uint8(row > 0), column] += value * _HALF[row]
            total += abs(value)
    return at if total <= _LIMIT else _FLAW


@_inner
def _level(value: int, bits: int) -> int:
    """The byte for a fixed-point value around zero."""
    return min(max((value + (1 << bits - 1) >> bits) + 128, 0), 255)


@kernel(
    types.uint64[::1], _INT[::1], _INT, _INT, _INT, types.uint16[:, ::1], types.uint16[::1],
    types.uint8[:, ::1], _INT[:, ::1], _PLANES, _nrt=False,
)  # fmt: skip
def _decode(
    words: np.ndarray, ends: np.ndarray, interval: int, across: int, down: int, codes: np.ndarray,
    steps: np.ndarray, quantizers: np.ndarray, scratch: np.ndarray, planes: np.ndarray,
) -> bool:  # fmt: skip
    """Fill the planes of Y, Cb and Cr. False unless each restart interval ends just where it should."""
    sums, means = scratch[:2], scratch[2]
    at = top = left = 0
    for end in ends:
        means[0] = means[1] = means[2] = 0
        for _ in range(interval):
            for block in range(across * down):
                at, symbol, change = _read(words, at, codes[0])
                means[0] += change * quantizers[0, 0]
                at = _skip_block(words, at, codes[1], steps)
                if symbol < 0 or at > end or abs(means[0]) > _LIMIT:
                    return False
                planes[0, np.uint64(top + (block >> 1)), np.uint64(left + (block & 1))] = _level(means[0], 3)
            for plane in range(1, 3):
                at, symbol, change = _read(words, at, codes[2 * plane])
                means[plane] += change * quantizers[plane, 0]
                at = _sum_block(words, at, codes[2 * plane + 1], quantizers[plane], means[plane], sums)
                if symbol < 0 or at > end:
                    return False
                if down == 1:  # libjpeg repeats the one pixel, unless the block covers two rows as well
                    planes[plane, top, left] = planes[plane, top, left + across - 1] = _level(means[plane], 3)
                    continue
                for y in range(2):
                    line, sign, odd = planes[plane, np.uint64(top + y), left:], 1 - 2 * y, 0
                    even = (sums[0, 0] + sign * sums[1, 0] + 4096 >> 13) * _HALF[0]
                    for column in range(1, 8, 2):
                        odd += (sums[0, column] + sign * sums[1, column] + 4096 >> 13) * _HALF[column]
                    line[0], line[1] = _level(even + odd, 20), _level(even - odd, 20)
            left += across
            if left == planes.shape[2]:
                top, left = top + down, 0
                if top == planes.shape[1]:
                    break
        if at <= end - 8:
            return False
        at = end
    return True


@kernel(_PLANES, _PLANES)
def _to_rgb(planes: np.ndarray, out: np.ndarray) -> None:
    """libjpeg's conversion, with 16 bits after the binary point."""
    for y in range(len(out)):
        line = out[y].reshape(-1)
        for x in range(out.shape[1]):
            luma, blue, red = planes[0, y, x] - 128 << 16, planes[1, y, x] - 128, planes[2, y, x] - 128
            line[3 * x] = _level(luma + 91881 * red, 16)
            line[3 * x + 1] = _level(luma - 22554 * blue - 46802 * red, 16)
            line[3 * x + 2] = _level(luma + 116130 * blue, 16)
