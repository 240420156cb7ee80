"""A user's torchvision transform, made to draw from a seed of the sample's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from prep.errors import UsageError

_TAKE_A_GENERATOR = frozenset({
    "_sample_dirichlet", "_standard_gamma", "bernoulli", "bernoulli_", "binomial", "cauchy_", "exponential_",
    "geometric_", "log_normal_", "multinomial", "normal", "normal_", "poisson", "rand", "rand_like",
    "randint", "randint_like", "randn", "randn_like", "random_", "randperm", "uniform_",
})  # fmt: skip


class SeededTransform:
    """It is tried once on a grey clip, which gives the shape of its results and finds mistakes early."""

    def __init__(self, transform: Callable[[Any], Any], shape: tuple[int, ...]) -> None:
        if not callable(transform):
            raise UsageError(f"transform is {transform!r}; it must be a torchvision v2 transform")
        self._transform = transform
        tried = self._run(torch.full(shape, 64, dtype=torch.uint8, device="cpu"), 0)
        if tried.dtype != torch.uint8 and not (tried.is_floating_point() and 0 <= tried.mean() <= 1):
            raise UsageError(
                "transform must give uint8, or floats from 0 to 1: the loader normalizes after it"
            )
        self.shape = tuple(tried.shape)

    def __call__(self, clip: torch.Tensor, seed: int) -> torch.Tensor:
        """uint8 `[T, 3, H, W]` to the same."""
        clip = self._run(clip, seed)
        if clip.shape != self.shape:
            raise UsageError(
                f"transform gave {list(clip.shape)} after {list(self.shape)}; a batch needs one shape"
            )
        return (clip * 255).round_().clamp_(0, 255).byte() if clip.is_floating_point() else clip

    def _run(self, clip: torch.Tensor, seed: int) -> torch.Tensor:
        # The clip stays a plain tensor, because some transforms, such as Grayscale, pass over a `Video`.
        with _OwnRandomness(seed):
            result = self._transform(clip)
        if not (torch.is_tensor(result) and result.ndim == 4 and result.shape[1] in (1, 3)):
            found = list(result.shape) if torch.is_tensor(result) else type(result).__name__
            raise UsageError(f"transform gave {found}; it must give frames, [T, 3, H, W]")
        return result.as_subclass(torch.Tensor).detach().expand(-1, 3, -1, -1)


class _OwnRandomness(TorchFunctionMode):
    """Hands torch's random functions a generator. A mode holds in its own thread only.

    Seeding the global generator instead would race with the other threads and with the model's dropout.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if getattr(function, "__name__", "") in _TAKE_A_GENERATOR and options.get("generator") is None:
            like = next(filter(torch.is_tensor, arguments), None)
            device = torch.device(options.get("device") or ("cpu" if like is None else like.device))
            if device not in self._generators:
                self._generators[device] = torch.Generator(device).manual_seed(self._seed)
            options = options | {"generator": self._generators[device]}
        return function(*arguments, **options)
