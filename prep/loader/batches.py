"""Three ways from stored samples to a batch, and the threads that work ahead of the consumer.

`assemble` may run on any thread; `deliver` follows it.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from prep.dataset.sample import Sample
from prep.errors import UsageError
from prep.loader.choices import Choice
from prep.loader.decode import Taken
from prep.loader.items import Items, collate
from prep.pixels.lookup.memory import Recycler
from prep.pixels.normalize import Normalize

T = TypeVar("T")
SampleRequest = tuple[Callable[[], Sample], Choice]  # how to get a sample, and what to take from it
Spread = Callable[[Callable[[range], list[Any]], int], list[Any]]  # as `Threads.spread`


@dataclass(slots=True)
class AssembledBatch:
    pixels: torch.Tensor
    others: dict[str, Any]
    uploaded: torch.cuda.Event | None = None


class HostBatches:
    """For the CPU: each sample is normalized into its place while its pixels are still in the cache."""

    def __init__(self, items: Items, in_flight: int) -> None:
        self._items = items
        self._memory = Recycler(keep=in_flight + 2)  # a training loop holds one batch while it takes the next

    def assemble(self, jobs: Sequence[SampleRequest], spread: Spread) -> AssembledBatch:
        decoder = self._items.decoder
        out = self._memory.empty((len(jobs), *decoder.shape), decoder.dtype)
        places = decoder.places_in(out)

        def place(slot: int, taken: Taken) -> None:
            decoder.normalize(decoder.pixels(taken), places[slot])

        return AssembledBatch(out, _gather(self._items, jobs, spread, place))

    def deliver(self, batch: AssembledBatch) -> dict[str, Any]:
        return {"pixel_values": batch.pixels} | batch.others


class DeviceBatches:
    """For other devices: bytes travel, a quarter the size of the floats that they become on delivery."""

    def __init__(self, items: Items, device: torch.device) -> None:
        self._items, self._decoder, self._device = items, items.decoder, device
        recipe = self._decoder.recipe
        self._normalize = Normalize(recipe.mean, recipe.std, self._decoder.dtype).to(device)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def assemble(self, jobs: Sequence[SampleRequest], spread: Spread) -> AssembledBatch:
        with self._own_stream():
            batch = self._upload(jobs, spread)
            batch.others = tree_map_only(torch.Tensor, self._send, batch.others)
            batch.uploaded = self._stream.record_event() if self._stream else None
        return batch

    def deliver(self, batch: AssembledBatch) -> dict[str, Any]:
        if batch.uploaded is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(batch.uploaded)
            # Else the allocator would give this memory to our next upload while the caller still reads it.
            for tensor in filter(torch.is_tensor, tree_leaves([batch.pixels, batch.others])):
                tensor.record_stream(stream)
        if batch.pixels.dtype == torch.uint8:
            pixels = self._normalize(batch.pixels, "BTHWC")
        else:
            pixels = batch.pixels.movedim(-1, 2).to(self._decoder.dtype)
        return {"pixel_values": pixels} | batch.others

    def _send(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._stream:
            return tensor.pin_memory().to(self._device, non_blocking=True)
        narrow = self._device.type == "mps" and tensor.dtype == torch.float64  # Apple's GPUs have no float64.
        return (tensor.float() if narrow else tensor).to(self._device)

    def _own_stream(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def _upload(self, jobs: Sequence[SampleRequest], spread: Spread) -> AssembledBatch:
        """A batch whose pixels are on the device, as a [B, T, H, W, 3] view of the stored values."""
        frames, _, *picture = self._decoder.shape
        clips, pinned = (len(jobs), frames), self._stream is not None
        if self._decoder.normalized:
            shape, dtype, channels = (*clips, 3, *picture), torch.float16, 2
        else:
            shape, dtype, channels = (*clips, *picture, 3), torch.uint8, -1
        staged = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pinned).movedim(channels, -1)
        slots = staged.numpy()

        def place(slot: int, taken: Taken) -> None:
            slots[slot] = self._decoder.pixels(taken)

        others = _gather(self._items, jobs, spread, place)
        return AssembledBatch(staged.to(self._device, non_blocking=pinned), others)


class DeviceJpegBatches(DeviceBatches):
    """The JPEGs themselves travel, and the device decodes a batch of them in one call."""

    def __init__(self, items: Items, device: torch.device) -> None:
        super().__init__(items, device)
        try:
            from torchcodec.decoders import decode_jpeg
        except (ImportError, OSError) as error:
            raise UsageError(
                f"decode_on_device needs torchcodec, built for this torch and CUDA ({error}): install both"
                " from the same index of pytorch.org"
            ) from None
        self._decode_jpeg = decode_jpeg

    def _upload(self, jobs: Sequence[SampleRequest], spread: Spread) -> AssembledBatch:
        samples: list[Any] = [None] * len(jobs)
        others = _gather(self._items, jobs, spread, samples.__setitem__)
        jpegs = [torch.from_numpy(np.array(jpeg)) for taken in samples for jpeg in self._decoder.jpegs(taken)]
        try:
            pictures = iter(self._decode_jpeg(jpegs, device=self._device))
            clips = [torch.stack([next(pictures) for _ in taken.distinct]) for taken in samples]
        except RuntimeError:
            for taken in samples:
                self._decoder.pixels(taken)  # nvJPEG does not say which one it refused
            raise
        return AssembledBatch(
            torch.stack(list(map(self._decoder.fit, samples, clips))).movedim(2, -1), others
        )


def _gather(
    items: Items, jobs: Sequence[SampleRequest], spread: Spread, place: Callable[[int, Taken], None]
) -> dict[str, Any]:
    """Read each job's sample and have `place` deal with its pixels. Gives the rest of the batch."""

    def take(slots: range) -> list[dict[str, Any]]:
        # A step at a time for all of them: a decoder drives Python's own code out of the processor's caches.
        samples = [jobs[slot][0]() for slot in slots]
        run = [items.take(sample, jobs[slot][1]) for slot, sample in zip(slots, samples, strict=True)]
        for slot, taken in zip(slots, run, strict=True):
            place(slot, taken)
        return list(map(items.details, run))

    return collate(spread(take, len(jobs)))


def ahead(items: Iterator[T], count: int) -> Iterator[T]:
    """The same items, pulled `count` places early, so that the work which each starts is under way."""
    pulled = deque(islice(items, count))
    for item in items:
        pulled.append(item)
        yield pulled.popleft()
    while pulled:
        yield pulled.popleft()


class Threads:
    """A pool whose results are asked for by calling them. With no threads, that call does the work."""

    def __init__(self, count: int, name: str) -> None:
        self._count = count
        self._pool = ThreadPoolExecutor(count, f"prep-{name}") if count else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # We do not wait for the threads, because a read may be stalled, and because the garbage collector may
        # run this on one of them.
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)

    def start(self, function: Callable[..., T], *arguments: Any) -> Callable[[], T]:
        return self._pool.submit(function, *arguments).result if self._pool else partial(function, *arguments)

    def spread(self, function: Callable[[range], list[T]], count: int) -> list[T]:
        """What `function` gives for the numbers below `count`. It gets runs, since a task has a cost."""
        length = min(8, -(-count // max(1, self._count))) or 1
        runs = [range(first, min(first + length, count)) for first in range(0, count, length)]
        results = [self.start(function, run) for run in runs]
        return [value for result in results for value in result()]
