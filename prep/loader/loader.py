"""Batches from a built dataset, in an order that can be resumed at any step."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch

from prep.dataset.reader import DatasetReader
from prep.errors import UsageError
from prep.loader.batches import DeviceBatches, DeviceJpegBatches, HostBatches, SampleRequest
from prep.loader.choices import Chooser
from prep.loader.decode import SampleDecoder
from prep.loader.mixture import Mixture
from prep.loader.order import Order, require_integer
from prep.loader.prefetch import Threads, ahead
from prep.loader.trainers import Ranks

_BATCHES_AHEAD = 2
# This many ranged requests are in flight at once, and at least twice as many samples are read ahead.
_REMOTE_READS = 32


@dataclass(slots=True)
class _Progress:
    seed: int
    epoch: int = 0
    batches: int = 0  # delivered in this epoch
    position: int = 0  # the samples in those batches, on all ranks


class Loader:
    """Yields `{"pixel_values": [B, T, 3, S, S], "input_ids": [B, L], "keys": [B strings]}`.

    Args:
        dataset: the folder or fsspec URL of a built dataset.
        batch_size: samples a step on each rank.
        num_workers: decoding threads. With 0, and the CPU as device, the calling thread decodes.
        seed: with the epoch, fixes the order, the captions and the augmentation. The same on every rank.
        device: where the batches are put, and normalized.
        rank, world_size: by default those of `torch.distributed` when iteration starts.
        evaluate: every sample once, in stored order, with its first caption and nothing random.
        dtype: of `pixel_values`.
        crop: the side of a random square to take; the central one when evaluating.
        flip: mirror half of the clips.
        frames: how many of the stored frames to take, one from each of that many equal segments.
        decode_on_device: decode JPEGs on the GPU, with nvJPEG.
    """

    def __init__(
        self,
        dataset: str | os.PathLike[str],
        /,
        batch_size: int,
        *,
        num_workers: int = 0,
        seed: int = 0,
        device: str | int | torch.device = "cpu",
        rank: int | None = None,
        world_size: int | None = None,
        evaluate: bool = False,
        dtype: torch.dtype = torch.float32,
        crop: int | None = None,
        flip: bool = False,
        frames: int | None = None,
        decode_on_device: bool = False,
    ) -> None:
        self._batch_size = require_integer("batch_size", batch_size, 1)
        self._evaluate = bool(evaluate)
        self._workers = require_integer("num_workers", num_workers, 0)
        self._progress = _Progress(require_integer("seed", seed, 0))
        self._resuming = False  # A loaded state waits for the next iterator.
        self._unstarted: _Progress | None = None  # It belongs to an iterator that has given no batch yet.
        self._reader = DatasetReader(dataset)
        recipe = self._reader.recipe
        self._mixture, self._ranks = Mixture([len(self._reader)]), Ranks(rank, world_size)
        self._order()  # This refuses a dataset that is smaller than one step.
        self._chooser = Chooser(recipe, evaluate, crop, flip, frames)

        device = _usable(device)
        # Small batches need more of them under way to keep every thread busy.
        self._ahead = max(_BATCHES_AHEAD, -(-self._workers // self._batch_size) + 1)
        if self._workers == 0:
            self._ahead = 0 if device.type == "cpu" else 1
        if decode_on_device and (recipe.storage != "jpeg" or device.type not in ("cpu", "cuda")):
            raise UsageError(
                f"decode_on_device needs jpeg storage and CUDA, not {recipe.storage} and {device}"
            )
        making = SampleDecoder(recipe, dtype), self._chooser.frames, self._chooser.size
        self._batches: HostBatches | DeviceBatches
        if decode_on_device:
            self._batches = DeviceJpegBatches(*making, device)
        elif device.type == "cpu":
            self._batches = HostBatches(*making, self._ahead)
        else:
            self._batches = DeviceBatches(*making, device)

    def __len__(self) -> int:
        """Steps in a whole epoch, which are the same on every rank."""
        return self._order().steps()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """The current epoch from its start, or once from the point that `load_state_dict` gave."""
        start = self._progress if self._resuming else _Progress(self._progress.seed, self._progress.epoch)
        self._progress, self._resuming = replace(start), False
        self._unstarted = self._progress
        return self._iterate(self._progress)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch to iterate next. Naming that of a loaded state keeps the place in it."""
        epoch = require_integer("epoch", epoch, 0)
        waiting = self._resuming or self._unstarted is self._progress
        if not (waiting and epoch == self._progress.epoch):
            self._progress, self._resuming = _Progress(self._progress.seed, epoch), False

    @property
    def batch_sampler(self) -> Any:
        """Where Lightning looks for `set_epoch` and the batch size."""
        sampler = SimpleNamespace(set_epoch=self._follow_lightning)
        return SimpleNamespace(sampler=sampler, batch_size=self._batch_size)

    def state_dict(self) -> dict[str, Any]:
        """Where iteration stands, as plain JSON. It is the same on every rank, so one rank can save it."""
        return self._identity() | asdict(self._progress)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take seed, epoch and place from `state`, so that the next iteration goes on from there."""
        identity, counters = self._identity(), asdict(self._progress)
        if missing := [name for name in (*identity, *counters) if name not in state]:
            raise UsageError(f"this is not the state of a prep.Loader: it has no {', '.join(missing)}")
        if state["dataset"] != identity["dataset"]:
            raise UsageError(
                f"the state was saved on other shards than those of {self._reader.store.root}; "
                "start an epoch with set_epoch instead"
            )
        if state["evaluate"] != identity["evaluate"]:
            raise UsageError(f"the state was saved by a loader with evaluate={state['evaluate']}")
        require_integer("the state's position", state["position"], 0, len(self._reader))
        values = {name: require_integer(f"the state's {name}", state[name], 0) for name in counters}
        self._progress, self._resuming = _Progress(**values), True

    def _follow_lightning(self, epoch: int) -> None:
        # Lightning makes its first iterator before it names the epoch, so that iterator has to move too.
        progress = self._progress
        if self._unstarted is progress and epoch != progress.epoch:
            progress.epoch, progress.batches, progress.position = epoch, 0, 0
        self.set_epoch(epoch)

    def _order(self) -> Order:
        return Order(self._mixture, self._batch_size, *self._ranks.find(), self._evaluate)

    def _identity(self) -> dict[str, Any]:
        return {"dataset": self._reader.fingerprint, "evaluate": self._evaluate}

    def _iterate(self, progress: _Progress) -> Iterator[dict[str, Any]]:
        if self._unstarted is progress:
            self._unstarted = None
        remote = self._reader.store.remote
        with (
            Threads(_REMOTE_READS if remote else 0, "read") as readers,
            Threads(self._workers, "decode") as decoders,
            Threads(self._ahead, "batch") as assemblers,
        ):
            steps = self._steps(progress, readers)
            if remote:
                steps = ahead(steps, -(-2 * _REMOTE_READS // self._batch_size))
            assemble = self._batches.assemble
            started = ((assemblers.start(assemble, jobs, decoders.spread), end) for jobs, end in steps)
            for assembled, end in ahead(started, self._ahead):
                batch = self._batches.deliver(assembled())
                progress.batches, progress.position = progress.batches + 1, end
                yield {"pixel_values": batch.pixels, "input_ids": batch.input_ids, "keys": batch.keys}

    def _steps(self, start: _Progress, readers: Threads) -> Iterator[tuple[list[SampleRequest], int]]:
        """Each step's jobs, with their reads started, and the position after it."""
        for draws, end in self._order().batches(start.seed, start.epoch, start.position):
            numbers = draws.samples
            reads = [readers.start(self._reader.sample, number) for number in numbers.tolist()]
            yield list(zip(reads, self._chooser.choose(numbers, start.seed, start.epoch), strict=True)), end


def _usable(device: str | int | torch.device) -> torch.device:
    try:
        # This also pins a bare "cuda" to the caller's current device, which our threads would not inherit.
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"device {device!r} cannot be used: {error}") from None
