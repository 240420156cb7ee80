"""Whether a still is a crop of another: the two are laid over each other, and what they share is compared."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from prep.copies.likeness import Picture, luma_of, overlay_agrees, shrunk

_SIDE, _MARGIN = 32, 7  # pixels of one picture, and those around its middle, which is looked for in the other
_OTHER_SIDES = range(20, 54, 2)
_LEAST_SHARED = 0.3  # of a side


def share_a_picture(a: Picture, b: Picture) -> bool:
    """A watermark may cover a part."""
    mirrored, corner, side = _roughly_placed(a, b)
    if mirrored:
        width, (left, top, right, bottom) = b.frames.shape[2], b.box
        b = b._replace(frames=b.frames[:, :, ::-1], box=(width - right, top, width - left, bottom))
    for pixels in (24, 24, 48, 48, 48, 0):
        low, high = corner.clip(0, 1), (corner + side).clip(0, 1)
        if (high - low).min() < _LEAST_SHARED:
            return False
        parts = _part(a, low, high), _part(b, (low - corner) / side, (high - corner) / side)
        if pixels:
            # A step of Gauss and Newton, which also fits the light, and gives a watermark little weight.
            x, y = (luma_of(one.planes(pixels))[0] for one in parts)
            down, across = np.gradient((x + y) / 2, *(high - low)[::-1] / pixels)
            at = (low - corner + (np.arange(pixels)[:, None] + 0.5) / pixels * (high - low)) / side
            causes = np.stack([across, down, across * at[:, 0] + down * at[:, 1:], x, x**0]).reshape(5, -1)
            weights = 1 / (1 + ((rest := (y - x).ravel()) - np.median(rest)) ** 2 / 20**2)
            step = np.linalg.lstsq((causes * weights).T, rest * weights)[0].clip(-0.05, 0.05)
            corner, side = corner + step[:2], side + step[2]
    return overlay_agrees(*parts)


def _roughly_placed(a: Picture, b: Picture) -> tuple[bool, np.ndarray, float]:
    """Whether `b` is mirrored, and its corner and side where `a` runs from 0 to 1."""
    whole, middle = (
        luma_of(a.planes(2 * _SIDE))[0],
        luma_of(b.planes(_SIDE))[0, _MARGIN:-_MARGIN, _MARGIN:-_MARGIN],
    )
    sought = np.stack([middle, middle[:, ::-1]]).reshape(2, -1) - middle.mean()
    sought, found = sought[: 2 - (a.is_drawn and b.is_drawn)], []
    for side in _OTHER_SIDES:
        windows = sliding_window_view(shrunk(whole, side), middle.shape)
        flat = windows.reshape(-1, middle.size)
        fits = (sought @ flat.T / (flat.std(axis=1) + 1)).reshape(-1, *windows.shape[:2])
        found.append((fits.max(), side, *np.unravel_index(fits.argmax(), fits.shape)))
    _, side, mirrored, top, left = max(found)
    return bool(mirrored), (np.array([left, top]) - _MARGIN) / side, _SIDE / side


def _part(picture: Picture, low: np.ndarray, high: np.ndarray) -> Picture:
    first, last = np.reshape(picture.box, (2, 2))
    corners = (first + np.array([low, high]) * (last - first)).clip(first, last)
    return picture._replace(box=tuple(corners.ravel().tolist()))
