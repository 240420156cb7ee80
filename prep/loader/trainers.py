"""What the program that trains decides for us: which rank this process is, and which epoch it is in.

Trainers do not always tell a dataset. Lightning calls `set_epoch` only on samplers, no trainer calls it
through a `ConcatDataset` or a `Subset`, and Accelerate deals an iterable dataset out to the ranks without
saying so. We therefore look for the trainer among our callers. A plain loop has none, and gets only what it
asks for.
"""

import inspect
import os
import traceback
from typing import Any, NamedTuple

import torch

from prep.errors import UsageError
from prep.loader.order import require_integer

_TORCH = "torch.utils.data.dataloader"
_ACCELERATE = "accelerate.data_loader"
_LIGHTNING = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


class Ranks:
    """The caller's rank and world size, else torch.distributed's, else torchrun's variables, else 0 of 1.

    They are looked up at each use, because Lightning starts its processes after the loader is made.
    """

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        if (rank is None) != (world_size is None):
            raise UsageError("pass both rank and world_size, or neither")
        self.given = rank is not None
        if rank is None or world_size is None:
            launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
            found = (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if launched else (0, 1)
            rank, world_size = _in_process_group() or found
        world_size = require_integer("world_size", world_size, 1)
        self._known = require_integer("rank", rank, 0, world_size - 1), world_size

    def find(self) -> tuple[int, int]:
        return self._known if self.given else _in_process_group() or self._known

    def __getstate__(self) -> dict[str, Any]:
        # A spawned DataLoader worker is outside the process group, so it takes the answer with it.
        return vars(self) | {"_known": self.find()}


class Callers(NamedTuple):
    """What the trainer and the `DataLoader` that are reading from us say."""

    epoch: int | None = None  # It is None when no trainer is reading.
    accelerate: bool = False  # Accelerate deals out an iterable dataset itself.
    dispatches: bool = False  # Accelerate's first process reads for all, and can send only tensors.
    persistent: bool = False  # The DataLoader keeps its workers from one epoch to the next.


class Epoch:
    """The epoch that `set_epoch` gave, else that of the trainer which is reading, else 0."""

    def __init__(self) -> None:
        # The memory is shared so that a new epoch reaches persistent workers.
        self._given = torch.full((), -1, dtype=torch.int64, device="cpu").share_memory_()
        self._callers_of_worker = Callers()
        self._uses_in_worker = 0

    def set(self, epoch: int) -> None:
        self._given.fill_(require_integer("epoch", epoch, 0))

    def callers(self) -> Callers:
        # A forked worker still has its parent's callers on its stack. A spawned one got them when pickled.
        found = _find_callers()
        return self._callers_of_worker if found.epoch is None and _in_worker() else found

    def take(self) -> int:
        """The epoch for one use, which is a pass over a stream or one item of a map-style dataset."""
        if (given := int(self._given)) >= 0:
            return given
        callers = self.callers()
        if callers.epoch is None or not (callers.persistent and _in_worker()):
            return callers.epoch or 0
        # A persistent worker sees only the epoch in which it started. Counting on from there gives a stream
        # its true epoch, and gives each item of a map-style dataset a new draw.
        self._uses_in_worker += 1
        return callers.epoch + self._uses_in_worker - 1

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_callers_of_worker": _find_callers()}


def _in_process_group() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def _in_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None


def _find_callers() -> Callers:
    persistent = False
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__")
        if module not in (_TORCH, _ACCELERATE, *_LIGHTNING):
            continue
        caller: Any = frame.f_locals.get("self")
        if module == _TORCH:
            persistent = persistent or getattr(caller, "persistent_workers", False)
        elif module == _ACCELERATE and hasattr(caller, "iteration"):
            dispatches = type(caller).__name__ == "DataLoaderDispatcher" and caller.state.num_processes > 1
            return Callers(caller.iteration, accelerate=True, dispatches=dispatches, persistent=persistent)
        elif hasattr(caller, "current_epoch"):
            return Callers(caller.current_epoch, persistent=persistent)
    return Callers()
