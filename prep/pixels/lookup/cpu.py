"""The table lookup on a CPU, in numba.

Threads are our own, started for each call. numba's `parallel=True` cannot be used: its OpenMP layer
dies in a forked worker, and its other built-in layer aborts when two threads enter it at once.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from math import gcd
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from prep.pixels import compiled
from prep.pixels.compiled import picked

_LINE = 64  # bytes in a cache line
_ELEMENTS_PER_THREAD = 2**20  # below this, starting a thread costs more than it saves
_NO_FORMULA = np.empty((0, 2), np.float32)
# These add up to 1 / 255. A byte times the first is exact, and adding the rest rounds as the division does.
_MOST_OF_A_STEP, _REST_OF_A_STEP = 257 / 2**16, 1 / 255 - 257 / 2**16


def lookup(
    table: np.ndarray,
    source: np.ndarray,
    out: np.ndarray,
    threads: int = 1,
    formula: np.ndarray | None = None,
) -> None:
    """Set `out[..., c] = table[c, source[..., c]]` for [B, T, H, W, C] arrays of any strides.

    With the table's `formula_of`, RGB pixels become planes of floats by arithmetic, to the same bits.
    """
    clips, frames, height, width, channels = source.shape
    if source.strides[2] == width * source.strides[3] and out.strides[2] == width * out.strides[3]:
        # Longer rows cost less to start; these still fit the L1 cache, where each channel reads them again.
        joined = gcd(height, 32)
        height, width = height // joined, width * joined
        shape = clips, frames, height, width, channels
        source, out = source.reshape(shape), out.reshape(shape)
    period = 1
    if out.strides[3:] == (channels * out.itemsize, out.itemsize) and source.strides[3:] == (channels, 1):
        # Channels stay interleaved, so a row is one run whose elements take the table's rows in turn.
        source, out = (array.reshape(clips, frames, height, -1, 1) for array in (source, out))
        period, table = channels, np.resize(table, (channels + _LINE // table.itemsize, 256))

    kernel = partial(_kernel(table.dtype), table, _NO_FORMULA if formula is None else formula, period)
    rows = clips * frames * height
    threads = min(threads, source.size // _ELEMENTS_PER_THREAD)
    if threads <= 1:
        kernel(source, out, 0, rows)
        return
    shares = [(rows * part // threads, rows * (part + 1) // threads) for part in range(threads)]
    with ThreadPoolExecutor(threads - 1) as pool:
        others = [pool.submit(kernel, source, out, *share) for share in shares[1:]]
        kernel(source, out, *shares[0])
        for other in others:
            other.result()


@cache
def _kernel(bits: np.dtype) -> Any:
    """`_lookup_rows` compiled once for all strides; numba alone would compile for each kind of array."""
    entry, count = numba.from_dtype(bits), numba.int64
    table = numba.types.Array(entry, 2, "C", readonly=True)
    source = numba.types.Array(numba.uint8, 5, "A", readonly=True)
    formula = numba.types.Array(numba.float32, 2, "C", readonly=True)
    out = numba.types.Array(entry, 5, "A")
    # It allocates nothing. Counting references to each row's views would cost more than a cropped row does.
    return compiled.kernel(table, formula, count, source, out, count, count, _nrt=False)(_lookup_rows)


def _lookup_rows(
    table: np.ndarray,
    formula: np.ndarray,
    period: int,
    source: np.ndarray,
    out: np.ndarray,
    first: int,
    last: int,
) -> None:
    _, frames, height, _, channels = source.shape
    for row in range(first, last):
        frame, y = divmod(row, height)
        clip, frame = divmod(frame, frames)
        for c in range(channels):
            run, place = source[clip, frame, y, :, c], out[clip, frame, y, :, c]
            _lookup_run(table[c:], formula[c:], period, run, place)
    _publish()


@numba.njit(inline="always")
def _lookup_run(
    table: np.ndarray, formula: np.ndarray, period: int, source: np.ndarray, out: np.ndarray
) -> None:
    """Set `out[x] = table[x % period, source[x]]`, by whole cache lines where `out` has them."""
    size, address = table.itemsize, np.int64(out.ctypes.data)
    lanes, start, stop = _LINE // size, 0, 0
    if out.strides[0] == size and address % size == 0:
        start = min(int(-address % _LINE // size), len(out))
        stop = len(out) - (len(out) - start) % lanes

    # Constant steps fold into the instructions, so the common ones get loops of their own.
    if period > 1:
        for x in range(start, stop, lanes):
            _stream_line(table, x % period, 1, source, 1, out, x)
    elif len(formula) and source.strides[0] == 3:
        for x in range(start, stop, lanes):
            _stream_computed(formula[0, 0], formula[0, 1], source, 3, out, x)
    elif len(formula) and source.strides[0] == -3:
        for x in range(start, stop, lanes):
            _stream_computed(formula[0, 0], formula[0, 1], source, -3, out, x)
    elif source.strides[0] == 3:
        for x in range(start, stop, lanes):
            _stream_line(table, 0, 0, source, 3, out, x)
    else:
        for x in range(start, stop, lanes):
            _stream_line(table, 0, 0, source, source.strides[0], out, x)

    for begin, end in ((0, start), (stop, len(out))):
        for x in range(begin, end):
            out[x] = table[x % period if period > 1 else 0, source[x]]


@intrinsic
def _stream_line(
    _: Any, table: Any, row: Any, row_step: Any, source: Any, step: Any, out: Any, x: Any
) -> Any:
    """Fill the cache line at `out[x]` from the table."""
    line = ir.VectorType(ir.IntType(table.dtype.bitwidth), _LINE * 8 // table.dtype.bitwidth)
    word = ir.IntType(64)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        table, source, out = (
            context.make_array(signature.args[n])(context, builder, arguments[n]).data for n in (0, 3, 5)
        )
        _, row, row_step, _, step, _, x = arguments
        table = builder.gep(table, [builder.mul(row, word(256))])
        source = builder.gep(source, [builder.mul(x, step)])
        result = line(None)
        for lane in range(line.count):
            byte = builder.load(builder.gep(source, [builder.mul(step, word(lane))]))
            values = builder.gep(table, [builder.mul(row_step, word(256 * lane))])
            value = builder.load(builder.gep(values, [builder.zext(byte, word)]))
            result = builder.insert_element(result, value, word(lane))
        _store_line(builder, result, builder.gep(out, [x]))

    return numba.void(table, numba.int64, numba.int64, source, numba.int64, out, numba.int64), emit


@intrinsic(prefer_literal=True)
def _stream_computed(_: Any, mean: Any, std: Any, source: Any, step: Any, out: Any, x: Any) -> Any:
    """Fill the cache line at `out[x]` by vector arithmetic, which is quicker than sixteen lookups."""
    offsets = [lane * step.literal_value for lane in range(_LINE // 4)]
    # Four pixels a load, which must not reach past the last one. Each then stays in its part of a register.
    starts = [min(*offsets[lane : lane + 4], max(offsets) - 15) for lane in range(0, len(offsets), 4)]
    lanes = [lane // 4 * 16 + offset - starts[lane // 4] for lane, offset in enumerate(offsets)]
    word, piece, line = ir.IntType(64), ir.VectorType(ir.IntType(8), 16), ir.VectorType(ir.FloatType(), 16)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, out = (
            context.make_array(signature.args[n])(context, builder, arguments[n]).data for n in (2, 4)
        )
        mean, std = (
            picked(builder, builder.insert_element(line(None), value, word(0)), line(None), [0] * 16)
            for value in arguments[:2]
        )
        x = arguments[5]
        first = builder.gep(source, [builder.mul(x, word(step.literal_value))])
        places = [builder.bitcast(builder.gep(first, [word(start)]), piece.as_pointer()) for start in starts]
        pieces = [builder.load(place, align=1) for place in places]
        halves = [picked(builder, pieces[at], pieces[at + 1], range(32)) for at in (0, 2)]
        pixels = picked(builder, halves[0], halves[1], range(64))
        widened = picked(
            builder, pixels, pixels.type(None), [n for lane in lanes for n in (lane, 64, 64, 64)]
        )
        values = builder.sitofp(builder.bitcast(widened, ir.VectorType(ir.IntType(32), 16)), line)
        most, rest = (
            builder.fmul(values, line([part] * line.count)) for part in (_MOST_OF_A_STEP, _REST_OF_A_STEP)
        )
        _store_line(
            builder, builder.fdiv(builder.fsub(builder.fadd(most, rest), mean), std), builder.gep(out, [x])
        )

    return numba.void(numba.float32, numba.float32, source, step, out, numba.int64), emit


def _store_line(builder: Any, line: Any, address: Any) -> None:
    """A non-temporal store, for which numba has no word.

    An ordinary store first reads the line that it overwrites, which doubles the traffic to memory.
    """
    store = builder.store(line, builder.bitcast(address, line.type.as_pointer()), align=_LINE)
    store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))


@intrinsic
def _publish(_: Any) -> Any:
    """Make non-temporal stores visible to other threads."""

    def emit(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> None:
        builder.fence("seq_cst")

    return numba.void(), emit
