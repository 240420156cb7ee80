"""HLG and PQ to BT.709 SDR, with Hable's curve on the brightest channel."""

from functools import cache
from typing import Any

import numpy as np

PQ, HLG = 16, 18  # FFmpeg's numbers for the two transfer functions
LEVELS = 4096  # input pixels are 12-bit

_PEAK = 10.0  # 1,000 nits, in units of SDR's 100
_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


@cache
def _light(transfer: int) -> np.ndarray:
    """Each code value as displayed light (ITU-R BT.2100)."""
    signal = np.linspace(0, 1, LEVELS)
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        nits = 10000 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
    else:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        nits = 1000 * np.where(signal <= 0.5, signal**2 / 3, bright) ** 1.2
    return (nits / 100).astype(np.float32)


def _hable(x: Any) -> Any:
    return (x * (0.15 * x + 0.05) + 0.004) / (x * (0.15 * x + 0.5) + 0.06) - 0.02 / 0.3


def tonemap(planes: Any, transfer: int, *, wide_gamut: bool) -> Any:
    """12-bit integer RGB `[3, H, W]` to uint8 `[3, H, W]`, as a NumPy array or a tensor on its device."""
    if isinstance(planes, np.ndarray):
        xp: Any = np
    else:
        import torch as xp
    light = xp.asarray(_light(transfer), device=planes.device)[planes]
    if wide_gamut:
        # Spelled out: a matrix product would start BLAS threads, and round differently on each machine.
        red, green, blue = light
        light = xp.stack([a * red + b * green + c * blue for a, b, c in _TO_BT709.tolist()])
    brightest = xp.amax(light, 0).clip(1e-3, None)
    light *= _hable(brightest) / (brightest * _hable(_PEAK))
    return xp.asarray(light.clip(0, 1) ** (1 / 2.4) * 255 + 0.5, dtype=xp.uint8)
