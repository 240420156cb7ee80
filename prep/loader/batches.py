"""Three ways from stored samples to a batch. `assemble` may run ahead on any thread; `deliver` follows it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from prep.dataset.sample import Sample
from prep.loader.choices import Choice
from prep.loader.decode import SampleDecoder
from prep.pixels.lookup.memory import Recycler
from prep.pixels.normalize import Normalize

SampleRequest = tuple[Callable[[], Sample], Choice]  # how to get a sample, and what to take from it
Spread = Callable[[Callable[[int], Any], int], Iterable[Any]]  # calls a function on range(n), in threads


@dataclass(slots=True)
class Batch:
    pixels: torch.Tensor
    input_ids: torch.Tensor
    keys: list[str]
    uploaded: torch.cuda.Event | None = None


class HostBatches:
    """For the CPU: each sample is normalized into its place while its pixels are still in the cache."""

    def __init__(self, decoder: SampleDecoder, frames: int, size: int, in_flight: int) -> None:
        self._decoder, self._frames, self._size = decoder, frames, size
        self._memory = Recycler(keep=in_flight + 2)  # a training loop holds one batch while it takes the next

    def assemble(self, jobs: Sequence[SampleRequest], spread: Spread) -> Batch:
        decoder = self._decoder
        out = self._memory.empty((len(jobs), self._frames, 3, self._size, self._size), decoder.dtype)

        def place(slot: int, sample: Sample, choice: Choice) -> None:
            decoder.normalize(decoder.pixels(sample, choice), out[slot])

        return Batch(out, *_gather(decoder, jobs, spread, place))

    def deliver(self, batch: Batch) -> Batch:
        return batch


class DeviceBatches:
    """For other devices: bytes travel, a quarter the size of the floats that they become on delivery."""

    def __init__(self, decoder: SampleDecoder, frames: int, size: int, device: torch.device) -> None:
        self._decoder, self._frames, self._size, self._device = decoder, frames, size, device
        self._normalize = Normalize(decoder.recipe.mean, decoder.recipe.std, decoder.dtype).to(device)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def assemble(self, jobs: Sequence[SampleRequest], spread: Spread) -> Batch:
        with self._own_stream():
            batch = self._upload(jobs, spread)
            input_ids = batch.input_ids.pin_memory() if self._stream else batch.input_ids
            batch.input_ids = input_ids.to(self._device, non_blocking=self._stream is not None)
            batch.uploaded = self._stream.record_event() if self._stream else None
        return batch

    def deliver(self, batch: Batch) -> Batch:
        if batch.uploaded is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(batch.uploaded)
            # Else the allocator would give this memory to our next upload while the caller still reads it.
            batch.pixels.record_stream(stream)
            batch.input_ids.record_stream(stream)
        if batch.pixels.dtype == torch.uint8:
            batch.pixels = self._normalize(batch.pixels, "BTHWC")
        else:
            batch.pixels = batch.pixels.movedim(-1, 2).to(self._decoder.dtype)
        return batch

    def _own_stream(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def _upload(self, jobs: Sequence[SampleRequest], spread: Spread) -> Batch:
        """A batch whose pixels are on the device, as a [B, T, H, W, 3] view of the stored values."""
        clips, picture, pinned = (len(jobs), self._frames), (self._size, self._size), self._stream is not None
        if self._decoder.payload.normalized:
            shape, dtype, channels = (*clips, 3, *picture), torch.float16, 2
        else:
            shape, dtype, channels = (*clips, *picture, 3), torch.uint8, -1
        staged = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pinned).movedim(channels, -1)
        slots = staged.numpy()

        def place(slot: int, sample: Sample, choice: Choice) -> None:
            slots[slot] = self._decoder.pixels(sample, choice)

        input_ids, keys = _gather(self._decoder, jobs, spread, place)
        return Batch(staged.to(self._device, non_blocking=pinned), input_ids, keys)


class DeviceJpegBatches(DeviceBatches):
    """The JPEGs themselves travel, and the device decodes a batch of them in one call."""

    def _upload(self, jobs: Sequence[SampleRequest], spread: Spread) -> Batch:
        samples: dict[int, tuple[Sample, Choice]] = {}
        input_ids, keys = _gather(self._decoder, jobs, spread, lambda slot, *job: samples.update({slot: job}))
        shape = (len(jobs), self._frames, 3, self._size, self._size)
        pixels = torch.empty(shape, dtype=torch.uint8, device=self._device)
        try:
            self._decode([samples[slot] for slot in range(len(jobs))], pixels)
        except RuntimeError:
            for sample, choice in samples.values():
                self._decoder.pixels(sample, choice)  # nvJPEG does not say which one it refused
            raise
        return Batch(pixels.movedim(2, -1), input_ids, keys)

    def _decode(self, samples: list[tuple[Sample, Choice]], out: torch.Tensor) -> None:
        from torchcodec.decoders import decode_jpeg

        if not samples:
            return
        jpegs = [torch.from_numpy(np.array(jpeg)) for job in samples for jpeg in self._decoder.jpegs(*job)]
        size = self._decoder.recipe.size
        clips = torch.stack(decode_jpeg(jpegs, device=self._device)).view(*out.shape[:3], size, size)
        for clip, slot, (_, choice) in zip(clips, out, samples, strict=True):
            clip = clip[..., choice.rows, choice.columns]
            slot.copy_(clip.flip(-1) if choice.flip else clip)


def _gather(
    decoder: SampleDecoder,
    jobs: Sequence[SampleRequest],
    spread: Spread,
    place: Callable[[int, Sample, Choice], None],
) -> tuple[torch.Tensor, list[str]]:
    """Read each job's sample and have `place` deal with its pixels. Gives the batch's ids and keys."""
    input_ids = np.empty((len(jobs), decoder.recipe.context_length), np.int64)

    def take(slot: int) -> str:
        read, choice = jobs[slot]
        sample = read()
        input_ids[slot] = decoder.tokens(sample, choice)
        place(slot, sample, choice)
        return sample.key

    keys = list(spread(take, len(jobs)))
    return torch.from_numpy(input_ids), keys
