"""uint8 frames to normalized floats, through a table of 256 entries a channel."""

import re
import warnings
from collections.abc import Sequence
from functools import cache
from math import isfinite

import numpy as np
import torch

from prep.errors import UsageError, require_choice
from prep.pixels.lookup.memory import Recycler
from prep.pixels.lookup.table import formula_of, lookup_table
from prep.recipe import CLIP_MEAN, CLIP_STD

DTYPES = (torch.float32, torch.float16, torch.bfloat16)

# The kernels copy table entries, so they see bits. NumPy has no bfloat16.
BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Normalize(torch.nn.Module):
    """Scales uint8 frames to [0, 1], normalizes them and puts channels first, in one pass.

    In float32 the values are those of torchvision's `ToTensor` then `Normalize`, bit for bit. `mean` and
    `std` have a value for each channel, or one for all.
    """

    _table: torch.Tensor

    def __init__(
        self,
        mean: Sequence[float] = CLIP_MEAN,
        std: Sequence[float] = CLIP_STD,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        require_choice("dtype", dtype, DTYPES)
        self.mean, self.std = _statistics(mean, std)
        table = torch.tensor(lookup_table(self.mean, self.std), dtype=dtype)
        self.register_buffer("_table", table, persistent=False)
        self._memory = Recycler(keep=2)

    def forward(
        self,
        frames: torch.Tensor | np.ndarray,
        layout: str = "THWC",
        *,
        memory_format: torch.memory_format = torch.contiguous_format,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Normalize `frames` on their own device.

        `layout` names the last axes, which end in HWC, CHW or CTHW; any number of axes may come before them.
        HWC becomes CHW, and the others keep their shape. `memory_format=torch.channels_last` gives the same
        shape with a pixel's channels adjacent in memory. `out` receives the result, whatever its strides.
        """
        if not isinstance(frames, torch.Tensor):
            frames = torch.from_numpy(np.require(frames, requirements=("C", "W")))
        if frames.dtype != torch.uint8:
            raise UsageError(f"frames are {frames.dtype}; they must be torch.uint8")
        require_choice("memory_format", memory_format, (torch.contiguous_format, torch.channels_last))
        axis_in, axis_out = _channel_axes(layout)
        source = self._channels_last(frames, axis_in, layout)
        shape = source.movedim(-1, axis_out).shape

        if out is not None:
            if (out.shape, out.dtype, out.device) != (shape, self._table.dtype, frames.device):
                raise UsageError(
                    f"out is {out.dtype} {list(out.shape)} on {out.device}; "
                    f"it must be {self._table.dtype} {list(shape)} on {frames.device}"
                )
            # Autograd cannot see our kernels write, and would go on trusting a saved copy of `out`.
            torch.autograd.graph.increment_version(out)
        elif memory_format == torch.channels_last:
            out = self._empty(source.shape, frames.device).movedim(-1, axis_out)
        else:
            out = self._empty(shape, frames.device)

        table = self._table.to(frames.device, non_blocking=frames.is_cuda)
        table = table.expand(source.shape[-1], 256).contiguous()
        _lookup(table, source, out.movedim(axis_out, -1), self.mean, self.std)
        return out

    def inverse(self, pixel_values: torch.Tensor, layout: str = "THWC") -> torch.Tensor:
        """The uint8 frames, in `layout`, that normalize to `pixel_values`. Values out of range saturate."""
        axis_in, axis_out = _channel_axes(layout)
        values = self._channels_last(pixel_values.detach(), axis_out, layout).float()
        values = (values * values.new_tensor(self.std) + values.new_tensor(self.mean)) * 255
        return values.round().clamp(0, 255).to(torch.uint8).movedim(-1, axis_in).contiguous()

    def extra_repr(self) -> str:
        return f"mean={self.mean}, std={self.std}, dtype={self._table.dtype}"

    def _channels_last(self, tensor: torch.Tensor, axis: int, layout: str) -> torch.Tensor:
        if tensor.ndim < max(3, -axis):
            raise UsageError(f"shape {list(tensor.shape)} has too few axes for layout {layout!r}")
        if len(self.mean) not in (1, tensor.shape[axis]):
            raise UsageError(
                f"shape {list(tensor.shape)} has {tensor.shape[axis]} channels under layout {layout!r}, "
                f"but mean and std have {len(self.mean)}"
            )
        return tensor.movedim(axis, -1)

    def _empty(self, shape: Sequence[int], device: torch.device) -> torch.Tensor:
        if device.type == "cpu" and not torch.compiler.is_compiling():
            return self._memory.empty(shape, self._table.dtype)
        return torch.empty(shape, dtype=self._table.dtype, device=device)


def _statistics(mean: Sequence[float], std: Sequence[float]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    means, stds = (tuple(map(float, np.atleast_1d(values))) for values in (mean, std))
    if not means or len(means) != len(stds):
        raise UsageError(f"mean has {len(means)} values and std has {len(stds)}; each needs one a channel")
    if not all(map(isfinite, means + stds)) or min(stds) <= 0:
        raise UsageError(f"mean is {means} and std is {stds}; both must be finite, and std above 0")
    return means, stds


def _channel_axes(layout: str) -> tuple[int, int]:
    """Where the channels are in the input and in the output, counted from the end."""
    if not re.fullmatch("[BN]?(T?HWC|T?CHW|CTHW)", layout):
        raise UsageError(f"layout is {layout!r}; it must be HWC, CHW, THWC, TCHW or CTHW, with B or N first")
    axis = layout.index("C") - len(layout)
    return axis, min(axis, -3)


def _lookup(
    table: torch.Tensor, source: torch.Tensor, out: torch.Tensor, mean: Sequence[float], std: Sequence[float]
) -> None:
    """Set `out[..., c] = table[c, source[..., c]]` with the best kernel that the device has."""
    if source.numel() == 0:
        return
    # A compiler or an exporter can follow plain torch operations, and fuses them itself.
    if torch.compiler.is_compiling() or not (source.is_cpu or _triton_runs(source.device)):
        out.copy_(table[torch.arange(len(table), device=table.device), source.int()])
        return
    if source.ndim > 5:
        for part, out_part in zip(source, out, strict=True):
            _lookup(table, part, out_part, mean, std)
        return

    bits, five_axes = BITS[table.itemsize], (None,) * (5 - source.ndim)
    table, source, out = table.view(bits), source[five_axes], out[five_axes].view(bits)
    if source.is_cuda:
        from prep.pixels.lookup import cuda

        with torch.cuda.device(source.device):
            cuda.lookup(table, source, out)
    else:
        from prep.pixels.lookup import cpu

        formula = formula_of(table.numpy(), mean, std)
        cpu.lookup(table.numpy(), source.numpy(), out.numpy(), torch.get_num_threads(), formula)


@cache
def _triton_runs(device: torch.device) -> bool:
    """torch for Windows comes without Triton, and Triton builds its launcher with a C compiler."""
    if device.type != "cuda":
        return False
    try:
        from prep.pixels.lookup import cuda

        table = torch.zeros(1, 256, dtype=torch.int32, device=device)
        source = torch.zeros(1, 1, 1, 1, 1, dtype=torch.uint8, device=device)
        with torch.cuda.device(device):
            cuda.lookup(table, source, source.int())
    except Exception as error:  # noqa: BLE001  Triton also asserts, and has errors of its own
        warnings.warn(f"Normalize is slower on CUDA without Triton, which cannot run: {error}", stacklevel=2)
        return False
    return True
