"""Normalization as a table: a byte has only 256 values."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def lookup_table(mean: Sequence[float], std: Sequence[float]) -> NDArray[np.float32]:
    """The normalized value of every byte, `[channels, 256]`.

    Each step rounds to float32, in torchvision's order, so the table equals `ToTensor` then `Normalize`.
    """
    unit = np.arange(256, dtype=np.float32) / np.float32(255)
    means, stds = np.array([mean], np.float32).T, np.array([std], np.float32).T
    return np.divide(unit - means, stds, dtype=np.float32)


def formula_of(bits: np.ndarray, mean: Sequence[float], std: Sequence[float]) -> NDArray[np.float32] | None:
    """Each channel's mean and std, if these are the bits of their float32 table, unrounded by any cast."""
    if bits.tobytes() != lookup_table(mean, std).tobytes():
        return None
    return np.array([mean, std], np.float32).T.copy()
