"""Batches from a built dataset, in an order that can be resumed at any step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from prep.errors import UsageError
from prep.loader.batches import DeviceBatches, DeviceJpegBatches, HostBatches, SampleRequest, Threads, ahead
from prep.loader.distinct import Sizes
from prep.loader.items import Items
from prep.loader.order import Order, require_integer
from prep.loader.sources import Datasets, Location
from prep.loader.trainers import Ranks
from prep.media.cache import DEFAULT_GB
from prep.processor.processor import Processor

_BATCHES_AHEAD = 2
# This many ranged requests are in flight at once, and at least twice as many samples are read ahead.
_REMOTE_READS = 32
_COUNTERS = ("seed", "epoch", "batches", "position")


@dataclass
class _Progress:
    seed: int
    epoch: int = 0
    batches: int = 0  # delivered in this epoch
    position: int = 0  # the samples in those batches, on all ranks
    finished: bool = False  # The loop has ended. A run that is resumed from here starts the next epoch.
    sizes: Sizes = ()  # for `distinct`
    delivered_all: bool = False  # The loop may not ask for more, as with `zip`.

    def following(self) -> "_Progress":
        return _Progress(self.seed, self.epoch + 1)


class Loader:
    """Yields batches of `pixel_values` [B, T, 3, S, S], `input_ids` [B, L], `keys` and `timestamps` [B, T].

    Each whole pass is the next epoch. docs/training.md has the details.

    A pass that is left early starts again. After `load_state_dict`, the same global batch gives the same
    batches, and another gives the samples that are left. The datasets, `where`, `weights` and `distinct` must
    stay the same.

    In a mixture, an epoch is as long as the datasets together, `frames` is by default the largest of theirs
    and `crop` the smallest. With `distinct`, the surplus of a very common value sits the epoch out. What a
    `transform` draws from torch is seeded by the sample's position, but Python's and NumPy's generators are
    not. Sound that does not exist is padding, where `audio_mask` is false.

    Args:
        dataset: the folder or fsspec URL of a dataset or view, or a dict of those with their weights. A
            mixture's batches have `datasets`, the place in that dict of each sample's own.
        batch_size: samples a step on each rank.
        num_workers: decoding threads. With 0, and the CPU as device, the calling thread decodes.
        seed: with the epoch, fixes the order, the captions and the augmentation. The same on every rank.
        device: where the batches are put, and normalized.
        rank, world_size: by default those of `torch.distributed` when iteration starts.
        evaluate: every sample once, in stored order, with its first caption and nothing random.
        where: a condition on the columns. Only the samples for which it holds are read.
        weights: an expression that says how often each sample comes in an epoch, on average.
        distinct: one or more expressions. No two samples of a step, on all ranks, agree in any.
            With `caption`, the captions that are drawn differ too.
        captions: the columns to draw captions from, with their weights, or False for no text.
        dtype: of `pixel_values`.
        mean, std: normalize with these, and not with the dataset's.
        crop: the side of a random square to take; the central one when evaluating.
        flip: mirror half of the samples.
        frames: how many of the stored frames to take, one from each of that many equal segments.
        fps: take the frames as a window at this rate instead.
        scale: the least and the most of a frame's area that a random crop covers, before it is resized.
            Evaluation then resizes the central square.
        transform: a torchvision v2 transform, which gets a sample's cropped frames as uint8 `[T, 3, S, S]`.
        columns: columns of the manifest, the table or an annotation, to add under their names.
            `text_embedding` is the stored vector of the caption that was drawn.
        audio: a sample rate. Adds `audio` and `audio_mask`, with a piece of mono sound for each frame.
        audio_seconds: the length of each piece: by default `1 / fps`, or else a second.
        all_captions: adds `all_captions` and `all_input_ids`, which list every caption of each sample.
        cache: a folder in which to keep what is read of a remote dataset. Ranks may share it.
        cache_gb: the most that the cache may hold.
        decode_on_device: decode JPEGs on the GPU, with nvJPEG.
    """

    def __init__(
        self,
        dataset: Datasets,
        /,
        batch_size: int,
        *,
        num_workers: int = 0,
        seed: int = 0,
        device: str | int | torch.device = "cpu",
        rank: int | None = None,
        world_size: int | None = None,
        evaluate: bool = False,
        where: str | None = None,
        weights: str | None = None,
        distinct: str | Sequence[str] | None = None,
        captions: Mapping[str, float] | bool | None = None,
        dtype: torch.dtype = torch.float32,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        crop: int | None = None,
        flip: bool = False,
        frames: int | None = None,
        fps: float | None = None,
        scale: tuple[float, float] | None = None,
        transform: Callable[[Any], Any] | None = None,
        columns: Sequence[str] | None = None,
        audio: int | None = None,
        audio_seconds: float | None = None,
        all_captions: bool = False,
        cache: Location | None = None,
        cache_gb: float = DEFAULT_GB,
        decode_on_device: bool = False,
    ) -> None:
        self._batch_size = require_integer("batch_size", batch_size, 1)
        self._evaluate = bool(evaluate)
        self._workers = require_integer("num_workers", num_workers, 0)
        self._progress = _Progress(require_integer("seed", seed, 0))
        self._resuming = False  # A loaded state waits for the next iterator.
        self._unstarted: _Progress | None = None  # It belongs to an iterator that has given no batch yet.
        self._items = Items(
            dataset, evaluate, dtype, crop, flip, frames, fps=fps, scale=scale, transform=transform,
            columns=columns, audio=audio, audio_seconds=audio_seconds, all_captions=all_captions, cache=cache,
            cache_gb=cache_gb, where=where, weights=weights, distinct=distinct, captions=captions, mean=mean,
            std=std,
        )  # fmt: skip
        self._sources, self._ranks = self._items.sources, Ranks(rank, world_size)
        len(self)  # This refuses a dataset that is smaller than one step.

        device = _usable(device)
        # Small batches need more of them under way to keep every thread busy.
        self._ahead = max(_BATCHES_AHEAD, -(-self._workers // self._batch_size) + 1)
        if self._workers == 0:
            self._ahead = 0 if device.type == "cpu" else 1
        held = all(reader.payload.holds_jpegs for reader in self._sources.readers)
        if decode_on_device and not (held and device.type in ("cpu", "cuda")):
            storages = ", ".join(sorted({recipe.storage for recipe in self._sources.recipes}))
            raise UsageError(f"decode_on_device needs jpeg storage and CUDA, not {storages} and {device}")
        self._batches: HostBatches | DeviceBatches
        if decode_on_device:
            self._batches = DeviceJpegBatches(self._items, device)
        elif device.type == "cpu":
            self._batches = HostBatches(self._items, self._ahead)
        else:
            self._batches = DeviceBatches(self._items, device)

    def __len__(self) -> int:
        """Steps in a whole epoch, which are the same on every rank and in every epoch."""
        return self._order(_Progress(self._progress.seed)).steps()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """The next epoch after a whole pass, the same after a part of one, or the rest of a state's."""
        self._progress, self._resuming = replace(self._next()), False
        self._unstarted = self._progress
        return self._iterate(self._progress)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch to iterate next. Naming that of a loaded state keeps the place in it."""
        epoch = require_integer("epoch", epoch, 0)
        waiting = self._resuming or self._unstarted is self._progress
        if waiting and epoch == self._progress.epoch:
            self._progress.finished = False
        else:
            self._progress, self._resuming = _Progress(self._progress.seed, epoch), False

    @property
    def left_out(self) -> int:
        """The samples that sit out the epoch: with no caption, or with no place in a whole batch."""
        if self._evaluate:
            return 0
        order = self._order(self._progress)
        taken = order.positions() if order.distinct else len(self) * self._batch_size * order.world_size
        return self._sources.uncaptioned + len(self._sources.mixture) - taken

    @property
    def processor(self) -> Processor:
        """Gives the pixels and ids that evaluation gives. Save it with the model."""
        return self._items.processor

    @property
    def batch_sampler(self) -> Any:
        """Where Lightning looks for `set_epoch` and the batch size."""
        sampler = SimpleNamespace(set_epoch=self._follow_lightning)
        return SimpleNamespace(sampler=sampler, batch_size=self._batch_size)

    def state_dict(self) -> dict[str, Any]:
        """Where iteration stands, as plain JSON. It is the same on every rank, so one rank can save it."""
        names = [*_COUNTERS, "finished"]
        sizes = {"sizes": list(map(list, self._progress.sizes))} if self._sources.distinct else {}
        return self._identity() | {name: getattr(self._progress, name) for name in names} | sizes

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take seed, epoch and place from `state`, so that the next iteration goes on from there."""
        identity = self._identity()
        if missing := [name for name in (*identity, *_COUNTERS) if name not in state]:
            raise UsageError(f"this is not the state of a prep.Loader: it has no {', '.join(missing)}")
        if state["dataset"] != identity["dataset"]:
            raise UsageError(
                f"the state was saved on other shards than those of {self._sources.names}, or with other"
                " weights, where or distinct; start an epoch with set_epoch instead"
            )
        if state["evaluate"] != identity["evaluate"]:
            raise UsageError(f"the state was saved by a loader with evaluate={state['evaluate']}")
        require_integer("the state's position", state["position"], 0, len(self._sources.mixture))
        seed, epoch, batches, position = (
            require_integer(f"the state's {one}", state[one], 0) for one in _COUNTERS
        )
        sizes = tuple((start, size) for start, size in state.get("sizes", ()))
        self._progress = _Progress(seed, epoch, batches, position, bool(state.get("finished")), sizes)
        self._resuming = True

    def _follow_lightning(self, epoch: int) -> None:
        # Lightning makes its first iterator before it names the epoch, so that iterator has to move too.
        progress = self._progress
        if self._unstarted is progress and epoch != progress.epoch:
            vars(progress).update(vars(_Progress(progress.seed, epoch)))
        self.set_epoch(epoch)

    def _next(self) -> _Progress:
        """Where the next pass starts."""
        now = self._progress
        if self._resuming or self._unstarted is now:
            return now.following() if now.finished else now
        return now.following() if now.finished or now.delivered_all else _Progress(now.seed, now.epoch)

    def _order(self, progress: _Progress) -> Order:
        mixture, distinct = self._sources.mixture, self._sources.distinct
        rank, world_size = self._ranks.find()
        seed, epoch, sizes = progress.seed, progress.epoch, progress.sizes
        return Order(
            mixture, self._batch_size, rank, world_size, self._evaluate, seed, epoch, distinct, sizes
        )

    def _identity(self) -> dict[str, Any]:
        return {"dataset": self._sources.fingerprint, "evaluate": self._evaluate}

    def _iterate(self, progress: _Progress) -> Iterator[dict[str, Any]]:
        if self._unstarted is progress:
            self._unstarted = None
        size = self._batch_size * self._ranks.find()[1]
        if self._sources.distinct and (not progress.sizes or progress.sizes[-1][1] != size):
            earlier = tuple(one for one in progress.sizes if one[0] < progress.position)
            progress.sizes = (*earlier, (progress.position, size))
        remote = any(reader.store.remote for reader in self._sources.readers)
        with (
            Threads(_REMOTE_READS if remote else 0, "read") as readers,
            Threads(self._workers, "decode") as decoders,
            Threads(self._ahead, "batch") as assemblers,
        ):
            order = self._order(progress)
            steps = self._steps(order, progress.position, readers)
            if remote:
                steps = ahead(steps, -(-2 * _REMOTE_READS // self._batch_size))
            assemble = self._batches.assemble
            started = (
                (assemblers.start(assemble, jobs, decoders.spread), count, end) for jobs, count, end in steps
            )
            for assembled, count, end in ahead(started, self._ahead):
                batch = self._batches.deliver(assembled())
                progress.batches, progress.position = progress.batches + 1, end
                progress.delivered_all = order.is_over(end)
                yield batch if count else {name: batch[name][:0] for name in batch}
        progress.finished = True

    def _steps(
        self, order: Order, position: int, readers: Threads
    ) -> Iterator[tuple[list[SampleRequest], int, int]]:
        """Each step's jobs with their reads started, the size of its batch, and the position after it."""
        sources = self._sources
        for draws, end in order.batches(position):
            if not (count := len(draws.samples)):
                # A rank that has nothing left to evaluate learns the shapes of its empty batch from a sample.
                draws = sources.mixture.in_order(np.zeros(1, np.int64))
            choices = self._items.chooser.choose(draws, order.seed)
            reads = [readers.start(sources.readers[one.dataset].sample, one.number) for one in choices]
            yield list(zip(reads, choices, strict=True)), count, end


def _usable(device: str | int | torch.device) -> torch.device:
    try:
        # This also pins a bare "cuda" to the caller's current device, which our threads would not inherit.
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"device {device!r} cannot be used: {error}") from None
