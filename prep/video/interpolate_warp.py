"""Sampling a picture between its pixels."""

from collections.abc import Callable

import numpy as np

Kernel = Callable[[np.ndarray], list[np.ndarray]]  # from a position's fraction, its neighbours' weights


def linear(fraction: np.ndarray) -> list[np.ndarray]:
    return [1 - fraction, fraction]


def cubic(fraction: np.ndarray) -> list[np.ndarray]:
    """Keys' kernel. Linear sampling blurs so much that a nearly still scene is better off blended."""
    rest = 1 - fraction
    dip = -0.75 * fraction * rest
    inner = fraction * fraction * (3 - 2 * fraction)
    return [dip * rest, 1 - inner - dip * fraction, inner - dip * rest, dip * fraction]


def warp(planes: np.ndarray, shift: np.ndarray, kernel: Kernel) -> np.ndarray:
    """Sample [C, H, W] planes at each pixel plus its shift, [2, H, W]. Edges extend outward."""
    height, width = planes.shape[1:]
    y = np.clip(shift[0] + np.arange(height, dtype=np.float32)[:, None], 0, height - 1)
    x = np.clip(shift[1] + np.arange(width, dtype=np.float32), 0, width - 1)
    top, left = np.floor(y), np.floor(x)
    down, across = kernel(y - top), kernel(x - left)

    margin = (len(down) // 2 - 1, len(down) // 2)
    padded = np.pad(planes, ((0, 0), margin, margin), mode="edge")
    stride = padded.shape[2]
    corner = top.astype(np.intp) * stride + left.astype(np.intp)
    warped = np.zeros_like(planes)
    for plane, total in zip(padded.reshape(len(planes), -1), warped, strict=True):
        for row, row_weight in enumerate(down):
            taps = (
                plane[row * stride + column :].take(corner) * weight for column, weight in enumerate(across)
            )
            total += sum(taps, next(taps)) * row_weight
    return warped
