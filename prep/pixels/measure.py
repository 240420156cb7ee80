"""What curation needs to know about a sample, from the frames that were decoded for it."""

from functools import cache
from typing import NamedTuple

import numpy as np

_GRID = 56  # cells a side
_CELL = 4  # points a side of a cell: one point alone would make the hash of fine detail a matter of chance
_LUMA = np.tile(np.array([0.299, 0.587, 0.114], np.float32), _CELL) / _CELL**2
_BANDS = 16  # frequencies a side that enter the hash
_PARTS = 4  # stretches of the clip, each of which gives 64 bits


class Measures(NamedTuple):
    brightness: float  # mean luma, 0 to 1
    motion: float  # mean absolute change of luma from one stored frame to the next, 0 to 1
    phash: str  # 256 bits as 64 hexadecimal digits; copies of a clip differ in few of them


def measure(pixels: np.ndarray) -> Measures:
    """Measure uint8 RGB frames of shape [T, H, W, 3]."""
    count, height, width, _ = pixels.shape
    if (height, width) != (_GRID * _CELL,) * 2:
        pixels = pixels.take(_positions(height), axis=1).take(_positions(width), axis=2)
    rows = np.add.reduce(pixels.reshape(count * _GRID, _CELL, -1), axis=1, dtype=np.uint16)
    luma = (rows.astype(np.float32).reshape(-1, len(_LUMA)) @ _LUMA).reshape(count, _GRID, _GRID)
    motion = np.abs(luma[1:] - luma[:-1]).mean() if count > 1 else 0.0
    return Measures(round(float(luma.sum() / luma.size) / 255, 5), round(float(motion) / 255, 5), _hash(luma))


def _hash(luma: np.ndarray) -> str:
    """Which low frequencies are above their median, with each quarter of the clip supplying its own share.

    Clips that only begin alike get different hashes that way, and a still keeps all 256 bits.
    """
    cosines = _cosines()
    spectra = (cosines @ luma @ cosines.T).reshape(len(luma), -1)
    # Rounding keeps the bits of a flat picture from being decided by floating-point noise.
    parts = np.rint(_part_weights(len(luma)) @ spectra)
    shares = parts.take(_shares())
    return np.packbits(shares > np.sort(shares, axis=1)[:, 31:32]).tobytes().hex()


@cache
def _positions(side: int) -> np.ndarray:
    return (2 * np.arange(_GRID * _CELL) + 1) * side // (2 * _GRID * _CELL)


@cache
def _cosines() -> np.ndarray:
    """Rows 1 to 16 of the DCT. Row 0 is the brightness, which should not change the hash."""
    angles = np.outer(np.arange(1, _BANDS + 1), np.arange(_GRID) + 0.5) * np.pi / _GRID
    return np.cos(angles).astype(np.float32)


@cache
def _part_weights(count: int) -> np.ndarray:
    """[4, count]: how much of each quarter of the clip a frame covers."""
    return np.eye(count, dtype=np.float32).repeat(_PARTS, axis=0).reshape(_PARTS, count, count).mean(axis=1)


@cache
def _shares() -> np.ndarray:
    """[4, 64]: each quarter's places in the four spectra, interleaved so that all get low and high ones."""
    interleaved = np.arange(_BANDS**2).reshape(_BANDS // 2, 2, _BANDS // 2, 2).transpose(1, 3, 0, 2)
    return interleaved.reshape(_PARTS, -1) + _BANDS**2 * np.arange(_PARTS)[:, None]
