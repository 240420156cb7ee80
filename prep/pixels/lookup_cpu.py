"""The table lookup on a CPU, in numba.

Threads are our own, started for each call. numba's `parallel=True` cannot be used: its OpenMP layer
dies in a forked worker, and its other built-in layer aborts when two threads enter it at once.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numba
import numpy as np

_ELEMENTS_PER_THREAD = 2**20  # below this, starting a thread costs more than it saves


@numba.njit(nogil=True)
def _lookup_rows(table: np.ndarray, source: np.ndarray, out: np.ndarray, first: int, last: int) -> None:
    _, frames, height, width, channels = source.shape
    for row in range(first, last):
        frame, y = divmod(row, height)
        clip, frame = divmod(frame, frames)
        # A row at a time, so that each channel after the first finds its source in the L1 cache.
        for channel in range(channels):
            values = table[channel]
            for x in range(width):
                out[clip, frame, y, x, channel] = values[source[clip, frame, y, x, channel]]


# With a read-only install and no home folder there is nowhere to cache, and each process compiles.
with suppress(RuntimeError):
    _lookup_rows.enable_caching()


def lookup(table: np.ndarray, source: np.ndarray, out: np.ndarray, threads: int = 1) -> None:
    """Set `out[..., c] = table[c, source[..., c]]` for [B, T, H, W, C] arrays of any strides."""
    rows = source.shape[0] * source.shape[1] * source.shape[2]
    threads = min(threads, source.size // _ELEMENTS_PER_THREAD)
    if threads <= 1:
        _lookup_rows(table, source, out, 0, rows)
        return
    shares = [(rows * part // threads, rows * (part + 1) // threads) for part in range(threads)]
    with ThreadPoolExecutor(threads - 1) as pool:
        others = [pool.submit(_lookup_rows, table, source, out, *share) for share in shares[1:]]
        _lookup_rows(table, source, out, *shares[0])
        for other in others:
            other.result()
