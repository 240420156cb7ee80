"""Quicker stand-ins for the layers of a transformer on a CPU, and finding out which precisions are quick."""

import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn

_BLOCK = 32  # channels that are rotated together
_ON_X86 = platform.machine() in ("x86_64", "AMD64") and torch.backends.mkldnn.is_available()
_SMALL = 5_000_000  # With fewer weights, a model is quick anyway, and rounding shows more in its vectors.
# X-CLIP's layers for a few tokens, which all else rests on.
_LIGHT = re.compile(r"^mit\.|^prompts_|\.message_")
_FIRST = ".0."  # in the name of a layer in the first block
_WORTH = 1.25  # how much quicker a precision must be than a more exact one


class PackedLinear:
    """A float32 layer whose weights oneDNN lays out once, and not for every product."""

    def __init__(self, layer: nn.Linear) -> None:
        self._weight, self._bias = layer.weight, layer.bias

    @cached_property
    def _packed(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self._weight, None)

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs[..., 0].numel() < 128:  # One search does not pay for the packing.
            return nn.functional.linear(inputs, self._weight, self._bias)
        return torch.ops.mkldnn._linear_pointwise(inputs, self._packed, self._bias, "none", [], "")


class Int8Linear:
    """A linear layer that multiplies 8-bit integers, with a scale for each token and for each output.

    A few channels of a transformer hold huge values, beside which all others would round to nothing. So
    inputs and weights are both rotated first, which spreads those values out and leaves the product as it is.
    Nothing is fitted to data, so no sample changes the values of another.
    """

    def __init__(self, layer: nn.Linear) -> None:
        self._weight, self._bias = layer.weight, layer.bias

    @cached_property
    def _weights(self) -> tuple[Tensor, Tensor]:
        """Made at the first call, so a tower that is not used costs nothing."""
        weights = _rotated(self._weight)
        # Without VNNI, a CPU adds the products of two neighbours in 16 bits, and would clip a larger sum.
        scales = torch.maximum(_scales(weights), _scales(weights[:, ::2] + weights[:, 1::2]))
        weights.div_(scales).round_()
        if _ON_X86 and weights.is_cpu:
            weights = torch.ops.onednn.qlinear_prepack(weights.to(torch.int8), None)
        return weights, scales.flatten()

    def __call__(self, inputs: Tensor) -> Tensor:
        (weights, steps), tokens = self._weights, _rotated(inputs)
        scales = _scales(tokens)
        if weights.is_mkldnn:
            codes = torch.addcmul(torch.tensor(128.5), tokens, 1 / scales, out=tokens).to(torch.uint8)
            zeros = torch.zeros(len(steps), dtype=torch.int64)
            products = torch.ops.onednn.qlinear_pointwise(
                codes, 1.0, 128, weights, steps, zeros, None, 1.0, 0, torch.float32, "none", [], ""
            )
        else:  # It is no quicker here, but a run that began in int8 can go on.
            products = tokens.div_(scales).round_() @ weights.T * steps
        bias = products.new_zeros(()) if self._bias is None else self._bias
        return torch.addcmul(bias, products, scales, out=products).view(*inputs.shape[:-1], -1)


def _rotated(values: Tensor) -> Tensor:
    return (values.reshape(-1, _BLOCK) @ _hadamard(values.device)).view(-1, values.shape[-1])


def _scales(rows: Tensor) -> Tensor:
    """For each row, the step in which its largest value is 127."""
    return torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).clamp_(min=1e-20) / 127


@cache
def _hadamard(device: torch.device) -> Tensor:
    signs = [[(-1) ** (row & column).bit_count() for column in range(_BLOCK)] for row in range(_BLOCK)]
    return torch.tensor(signs, dtype=torch.float32, device=device) / _BLOCK**0.5


def use_int8(model: nn.Module) -> None:
    """The end of the first MLP stays exact: in int8, it took SigLIP's cosine on some drawings to 0.99."""
    for name, layer in _stacked(model).items():
        if _FIRST not in name or layer.in_features <= layer.out_features:
            _stand_in(Int8Linear, [layer])


def use_packed_weights(model: nn.Module) -> None:
    """Where that is quicker, as on AMD's CPUs."""
    width = _width(model) if _ON_X86 and next(model.parameters()).is_cpu else 0
    if width and _seconds("packed", width) < _seconds("float32", width):
        _stand_in(PackedLinear, _stacked(model).values())


def quicker_precisions(model: nn.Module, device: torch.device) -> list[str]:
    """Those in which the model beats float32 on this device, the quickest first.

    A CPU is timed, as its flags do not tell: with AVX2, some multiply int8 twice as fast, and some no faster.
    """
    if not (width := _width(model)):
        return []
    if device.type != "cpu":
        return ["bfloat16"] * has_bfloat16(device)
    found, best = list[str](), min(_seconds(kind, width) for kind in ["float32", *["packed"] * _ON_X86])
    for precision in ["bfloat16"] * has_bfloat16(device) + ["int8"] * _ON_X86:
        if (seconds := _seconds(precision, width)) * _WORTH < best:
            found, best = [precision, *found], seconds
    return found


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    has_onednn = device.type == "cpu" and torch.backends.mkldnn.is_available()
    return has_onednn and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _stacked(model: nn.Module) -> dict[str, nn.Linear]:
    """The layers that take the time."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if type(layer) is nn.Linear and layer.in_features % _BLOCK == 0
        if re.search(r"\.\d+\.", name) and not _LIGHT.search(name)
    }


def _width(model: nn.Module) -> int:
    """That of most of its layers, up to one that is quick to time. 0 for a small model."""
    if sum(weights.numel() for weights in model.parameters()) < _SMALL:
        return 0
    return min(statistics.mode([layer.in_features for layer in _stacked(model).values()] or [768]), 768)


def _stand_in(kind: Callable[[nn.Linear], Any], layers: Iterable[nn.Linear]) -> None:
    """A layer keeps its weights, as some attention modules read them directly."""
    for layer in layers:
        layer.forward = kind(layer)  # type: ignore[method-assign]


@cache
def _seconds(kind: str, width: int) -> float:
    """For two layers like a transformer's. One thread's own time hardly depends on what else runs."""
    dtype, threads = torch.bfloat16 if kind == "bfloat16" else torch.float32, torch.get_num_threads()
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.autocast("cpu", enabled=False):
        first, second = (nn.Linear(a * width, b * width, dtype=dtype) for a, b in ((1, 2), (2, 1)))
        if stand_in := {"packed": PackedLinear, "int8": Int8Linear}.get(kind):
            _stand_in(stand_in, (first, second))
        tokens = torch.randn(256, width, dtype=dtype)
        torch.set_num_threads(1)
        try:
            return min(_timed(lambda: second(first(tokens))) for _ in range(3))
        finally:
            torch.set_num_threads(threads)


def _timed(work: Callable[[], object]) -> float:
    calls, started = 0, time.thread_time()
    while (seconds := time.thread_time() - started) < 0.02:  # Some systems count in steps of 16 ms.
        work()
        calls += 1
    return seconds / calls
