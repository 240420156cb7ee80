"""What the program that trains decides for us: this process's rank, the epoch, and who deals out samples."""

import os
import sys
from typing import Any, NamedTuple

import torch

from prep.errors import UsageError
from prep.loader.lightning import Fit, fit_now
from prep.loader.order import require_integer

_RANKS, _RECENT = 64, 8  # the ranks of one machine that may share a stream's memory, and passes of each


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


class Epoch:
    """What `set_epoch` gave, in memory that a `DataLoader`'s workers share, or else Lightning's epoch."""

    def __init__(self) -> None:
        self._given = torch.full((), -1, dtype=torch.int64, device="cpu").share_memory_()
        # Each of a rank's latest passes is one number, so workers need no lock: its count, then its mark.
        self._passes = torch.zeros((_RANKS, _RECENT), dtype=torch.int64, device="cpu").share_memory_()
        self._parents_fit: Fit | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no trainer, so it takes the answer with it.
        return vars(self) | {"_parents_fit": fit_now()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for tensor in (self._given, self._passes):
            tensor.share_memory_()

    def set(self, epoch: int) -> None:
        self._given.fill_(require_integer("epoch", epoch, 0))

    @property
    def given(self) -> int | None:
        if (epoch := int(self._given)) >= 0:
            return epoch
        fit = fit_now() or (self._parents_fit if torch.utils.data.get_worker_info() else None)
        return fit.epoch if fit else None

    def of_pass(self, rank: int, use: tuple[int, ...]) -> int:
        """The given epoch, or else the number of passes that this rank has begun before this one.

        The workers of one pass know each other by the seed that their `DataLoader` drew, and by `use`, which
        tells apart the passes of persistent ones. The first to come counts the pass, and the others find it.
        """
        if self.given is not None:
            return self.given
        worker, recent = torch.utils.data.get_worker_info(), self._passes[rank % _RANKS]
        mark = 0 if worker is None else hash((worker.seed - worker.id, *use)) % (2**32 - 1) + 1
        passes = [divmod(number, 2**32) for number in recent.tolist()]
        count = next((count for count, its in passes if mark and its == mark), max(passes)[0] + 1)
        recent[count % _RECENT] = count << 32 | mark
        return count - 1


class Accelerate(NamedTuple):
    """What Accelerate, and so transformers' Trainer, is doing with a dataset. It does not always tell it."""

    deals_out: bool = False  # It wants all of a stream, and gives each process its share.
    sends: bool = False  # Its first process reads a stream for all, and can send only tensors.
    dataset: Any = None  # of the prepared `DataLoader` that is being read
    epoch: int | None = None  # of that pass, unless workers outlive it, and would see only their first

    @classmethod
    def now(cls) -> "Accelerate":
        """Between passes, as when a length is asked for, only an `Accelerator`'s presence can be known."""
        state = sys.modules.get("accelerate.state")
        if state is None or not state.is_initialized():
            return cls()
        from accelerate.data_loader import DataLoaderDispatcher, IterableDatasetShard

        several, reading = state.PartialState().num_processes > 1, state.GradientState().active_dataloader
        if reading is None:
            return cls(several)
        dataset = (
            reading.dataset.dataset if isinstance(reading.dataset, IterableDatasetShard) else reading.dataset
        )
        epoch = None if reading.persistent_workers else reading.iteration
        return cls(several, several and isinstance(reading, DataLoaderDispatcher), dataset, epoch)


def _in_process_group() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None
