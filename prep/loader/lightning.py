"""Lightning tells only samplers the epoch. Through its entry point for callbacks, we learn it too.

Every `Trainer` imports this file, so it imports nothing of the loader's.
"""

import weakref
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch


class Fit(NamedTuple):
    """It goes with a worker. One that outlives its first epoch learns of later ones through `shared`."""

    first: int
    shared: torch.Tensor

    @property
    def epoch(self) -> int:
        return max(self.first, int(self.shared))


_fitting: list[tuple[Callable[[], Any], torch.Tensor]] = []  # the trainer, by a weak reference


def fit_now() -> Fit | None:
    """Workers start before any hook that follows a resume, so the trainer itself is asked."""
    return next((Fit(one.current_epoch, shared) for trainer, shared in _fitting if (one := trainer())), None)


@cache
def _callback(package: str) -> type:
    class PrepEpoch(import_module(package).Callback):  # type: ignore[misc]
        def on_fit_start(self, trainer: Any, _: Any) -> None:
            _fitting[:] = [
                (weakref.ref(trainer), torch.zeros((), dtype=torch.int64, device="cpu").share_memory_())
            ]

        def on_train_epoch_start(self, trainer: Any, _: Any) -> None:
            for _, shared in _fitting:
                shared.fill_(trainer.current_epoch)

        def on_fit_end(self, *_: Any) -> None:
            _fitting.clear()

        on_exception = on_fit_end

        def __reduce__(self) -> tuple[Any, ...]:
            return _new_callback, (package,)

    return PrepEpoch


def _new_callback(package: str) -> Any:
    return _callback(package)()


for_lightning = partial(_new_callback, "lightning.pytorch")
for_pytorch_lightning = partial(_new_callback, "pytorch_lightning")
