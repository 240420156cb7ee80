"""Host memory for the lookup's results."""

import weakref
from collections import deque
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import torch

_ALIGNMENT = 64  # as torch's own; the lookup is fastest on whole cache lines
_REUSED_SIZES = range(2**20, 2**31)  # malloc reuses smaller blocks itself; larger ones are too dear to hold


class Recycler:
    """Makes CPU tensors, and reuses the memory of the last few that have been freed.

    Faulting in fresh pages takes longer than the lookup that fills them. A block comes back only when its
    tensor's storage dies, so a result that is still held, even as a view, is never written again.
    """

    def __init__(self, keep: int) -> None:
        self._keep = keep
        self._free: deque[np.ndarray] = deque(maxlen=keep)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = prod(shape) * dtype.itemsize
        if size < _REUSED_SIZES.start:
            return torch.empty(shape, dtype=dtype, device="cpu")
        block = self._take(size + _ALIGNMENT)
        lease = block[-block.ctypes.data % _ALIGNMENT :][:size]
        if size in _REUSED_SIZES:
            weakref.finalize(lease, self._free.append, block)
        return torch.from_numpy(lease).view(dtype).view(shape)

    def _take(self, size: int) -> np.ndarray:
        try:
            while (block := self._free.pop()).size != size:
                pass
        except IndexError:
            # NumPy asks the kernel for huge pages and torch does not, which makes it five times slower.
            return np.empty(size, np.uint8)
        return block

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._keep,)
