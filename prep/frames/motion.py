"""Dense motion between two frames, in NumPy.

The field lives on the frame halfway between them: the point `x` there is at `x - motion / 2` in the first
frame and at `x + motion / 2` in the second. So every pixel of a new frame has a vector, and there are no
holes to fill. It is found coarse to fine. At each scale vectors are borrowed from neighbours where they match
better, which finds large and sharp-edged motion, then refined by Lucas and Kanade's least squares.
"""

from collections.abc import Callable

import numpy as np
from PIL import Image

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


_FINEST = 256 * 256  # pixels; finer motion costs more than it gains
_COARSEST = 6  # pixels on the short side
_SMOOTHNESS = 1e-3  # a squared gradient below which a vector follows its neighbours
_LENGTH_COST = 1e-4  # mismatch per pixel of motion, so that flat areas stay still


def estimate_motion(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The motion between two float32 [C, H, W] frames in [0, 1], and how far to trust it.

    Motion is [2, H, W]: pixels down, then pixels right. Trust is [1, H, W], from 0 where the motion explains
    under half of the difference between the frames (a cut, something that appears) to 1.
    """
    height, width = first.shape[1:]
    pair = np.stack([first.mean(axis=0), second.mean(axis=0)])
    scale = min(1.0, (_FINEST / (height * width)) ** 0.5)
    shapes = []
    while min(height, width) * scale >= _COARSEST:
        shapes.append((round(height * scale), round(width * scale)))
        scale /= 2
    if not shapes:
        return np.zeros((2, height, width), np.float32), np.zeros((1, height, width), np.float32)
    motion = np.zeros((2, 1, 1), np.float32)
    for shape in reversed(shapes):
        level = _resize(pair, shape)
        motion = _refine(level, _borrow(level, _rescale(motion, shape)))
        motion = _refine(level, motion)
    return _rescale(motion, (height, width)), _resize(_trust(level, motion)[None], (height, width))


def _trust(pair: np.ndarray, motion: np.ndarray) -> np.ndarray:
    first, second = _aligned(pair, motion)
    left, whole = _blur(_blur(np.stack([first - second, pair[0] - pair[1]]) ** 2, 4), 4)
    return np.clip(1 - 2 * left / (whole + 1e-6), 0, 1)


def _aligned(pair: np.ndarray, motion: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return warp(pair[:1], motion * -0.5, linear)[0], warp(pair[1:], motion * 0.5, linear)[0]


def _mismatch(pair: np.ndarray, motion: np.ndarray) -> np.ndarray:
    first, second = _aligned(pair, motion)
    return _blur(np.abs(first - second), 3) + _LENGTH_COST * np.abs(motion).sum(axis=0)


def _borrow(pair: np.ndarray, motion: np.ndarray) -> np.ndarray:
    reach = 6
    height, width = pair.shape[1:]
    padded = np.pad(motion, ((0, 0), (reach, reach), (reach, reach)), mode="edge")
    corners = [(0, reach), (2 * reach, reach), (reach, 0), (reach, 2 * reach)]
    candidates = [padded[:, y : y + height, x : x + width] for y, x in corners]
    least = _mismatch(pair, motion)
    for candidate in [*candidates, np.zeros_like(motion)]:
        mismatch = _mismatch(pair, candidate)
        motion = np.where(mismatch < least, candidate, motion)
        least = np.minimum(mismatch, least)
    return _blur(motion, 1)


def _refine(pair: np.ndarray, motion: np.ndarray) -> np.ndarray:
    first, second = _aligned(pair, motion)
    dy, dx = np.gradient((first + second) * 0.5)
    # Solving for the whole vector, not a correction, lets a window's pixels start from different vectors.
    target = dy * motion[0] + dx * motion[1] + first - second
    yy, xy, xx, ty, tx = _blur(np.stack([dy * dy, dy * dx, dx * dx, dy * target, dx * target]), 3)
    nearby = _blur(motion, 3)
    yy, xx = yy + _SMOOTHNESS, xx + _SMOOTHNESS
    ty, tx = ty + _SMOOTHNESS * nearby[0], tx + _SMOOTHNESS * nearby[1]
    solved = np.stack([xx * ty - xy * tx, yy * tx - xy * ty]) / (yy * xx - xy * xy)
    return motion + np.clip(solved - motion, -2, 2)  # the linear model holds only this far


def _blur(planes: np.ndarray, radius: int) -> np.ndarray:
    """The mean of a square window over the last two axes."""
    height, width = planes.shape[-2:]
    padded = np.pad(planes, [(0, 0)] * (planes.ndim - 2) + [(radius, radius)] * 2, mode="edge")
    side = 2 * radius + 1
    rows = sum((padded[..., y : y + height, :] for y in range(1, side)), padded[..., :height, :])
    return sum((rows[..., x : x + width] for x in range(1, side)), rows[..., :width]) / side**2


def _resize(planes: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    return np.array([Image.fromarray(p).resize(shape[::-1], Image.Resampling.BILINEAR) for p in planes])


def _rescale(motion: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    growth = np.divide(shape, motion.shape[1:]).astype(np.float32)
    return _resize(motion, shape) * growth[:, None, None]
