"""Taking a baseline JPEG apart into its tables and its bits. Anything unusual raises a plain error."""

from typing import NamedTuple

import numpy as np
import simplejpeg
from numba import types

from prep.pixels.compiled import kernel

_SOF, _DHT, _RST, _EOI, _SOS, _DQT, _DRI = 0xC0, 0xC4, 0xD0, 0xD9, 0xDA, 0xDB, 0xDD  # JPEG's markers
_METADATA = (*range(0xE0, 0xF0), 0xFE)
_LUMA_BLOCKS = {0x11: (1, 1), 0x21: (2, 1), 0x22: (2, 2)}
_PADDING = 2048  # more bytes than one unit can have, so that reads within a unit need no check


class JpegScan(NamedTuple):
    size: tuple[int, int]
    luma_blocks: tuple[int, int]  # across and down in a unit, which also has a block of Cb and one of Cr
    interval: int  # units between two restart markers, or 0
    codes: tuple[bytes, ...]  # the DC and the AC Huffman table of each component
    quantizers: np.ndarray  # [3, 64]
    words: np.ndarray  # the bits as uint64, with zeros after them
    ends: np.ndarray  # the bit at which each restart interval ends, with its padding


def read_scan(data: bytes) -> JpegScan:
    """Raises `ValueError` or `LookupError` unless one scan holds all of an 8-bit YCbCr picture."""
    if simplejpeg.decode_jpeg_header(data)[2] != "YCbCr":  # libjpeg checks the header on the way
        raise ValueError
    at, marker, segments = 2, 0, dict.fromkeys((_SOF, _DHT, _DQT, _DRI, _SOS), b"")
    while marker != _SOS:
        marker, end = data[at + 1], at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if data[at] != 0xFF:
            raise ValueError
        if marker not in _METADATA:
            segments[marker] += data[at + 4 : end]
        at = end
    frame, huffman, quantization, restart, scan = segments.values()
    depth, components, chroma_blocks, coefficients = frame[0], frame[6::3], frame[10::3], scan[7:]
    if (depth, components, chroma_blocks, coefficients) != (8, scan[1:7:2], b"\x11\x11", b"\0\x3f\0"):
        raise ValueError
    codes = {}
    while huffman:
        end = 17 + sum(huffman[1:17])
        codes[huffman[0]], huffman = huffman[1:end], huffman[end:]
    quantizers = {table[0]: table[1:] for table in np.frombuffer(quantization, np.uint8).reshape(-1, 65)}
    if max(quantizers) > 3:  # a table of 16 bits
        raise ValueError
    return JpegScan(
        (int.from_bytes(frame[3:5]), int.from_bytes(frame[1:3])),
        _LUMA_BLOCKS[frame[7]],
        int.from_bytes(restart[-2:]),
        tuple(codes[name] for both in scan[2:7:2] for name in (both >> 4, 16 | both & 15)),
        np.stack([quantizers[name] for name in frame[8::3]]),
        *_bits(np.frombuffer(data, np.uint8, offset=at)),
    )


def _bits(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In a scan, each 0xFF is followed by a zero to drop, by the next restart marker, or by the end."""
    escapes = np.flatnonzero(data[:-1] == 0xFF)
    escapes = escapes[: np.flatnonzero(data[escapes + 1] == _EOI)[0] + 1]
    markers = escapes[data[escapes + 1] > 0]
    if (data[markers[:-1] + 1] != _RST + np.arange(len(markers) - 1) % 8).any():
        raise ValueError
    dropped = np.sort(np.concatenate([escapes + 1, markers]))
    _copy_without(data, dropped, kept := np.zeros((dropped[-1] + _PADDING) // 8 * 8, np.uint8))
    return kept.view(">u8").astype(np.uint64), 8 * (markers - dropped.searchsorted(markers))


@kernel(types.Array(types.uint8, 1, "C", readonly=True), types.int64[::1], types.uint8[::1])
def _copy_without(data: np.ndarray, dropped: np.ndarray, out: np.ndarray) -> None:
    start = 0
    for before, stop in enumerate(dropped):
        run, target = data[start:stop], out[start - before :]
        for at in range(len(run)):
            target[at] = run[at]
        start = stop + 1
