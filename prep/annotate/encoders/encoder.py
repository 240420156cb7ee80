"""What all encoders share: batches, the mean of a clip's frames, and doing repeated work once.

What an encoder keeps of a sample is its "view", `[K, D]`. The first row is the sample's embedding. Only
X-CLIP has more, because it adapts each text to the patches of the clip that it is compared with.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

from prep.annotate.annotator import frames_of, prepared_batches
from prep.annotate.models import inference
from prep.dataset.info import ShardInfo
from prep.dataset.reader import Selection
from prep.dataset.sample import Sample
from prep.dataset.view import Caption
from prep.errors import PrepError, UsageError
from prep.progress import Progress

_TEXTS_AT_ONCE = 128
_FRAMES_ON_A_CPU = 8  # at once. More would leave its cache, and take fresh memory in every layer.
_REMEMBERED = 16_384  # frames, and as many texts

Captions = Callable[[ShardInfo], list[list[Caption]]]
_Batch = tuple[np.ndarray, list[int], list[bytes]]  # all frames, each clip's count, and each frame's digest


class Encoder:
    """A subclass fits frames to its model, and gives the features of frames and of texts."""

    sees = reads = True  # whether it takes frames, and texts
    sees_clips = False  # whether it takes a clip's frames together
    adapts_texts = False  # When it does, a stored embedding is not enough to compare a clip with a text.
    block = 256, 8192  # the samples and texts to compare at once

    def __init__(
        self, name: str, device: torch.device, dtype: torch.dtype, batch_size: int, progress: Progress
    ) -> None:
        self.name, self.device, self.dtype, self._batch_size = name, device, dtype, batch_size
        self.precision, self._progress = str(dtype).removeprefix("torch."), progress
        self._width: int | None = None
        self._forget()

    def hasten(self, reader: Selection, *, frames: bool, captions: Captions | None) -> None:
        """Under `auto`, leave float32 for the quickest precision that agrees with it on some of these."""

    def views(self, reader: Selection, shard: ShardInfo) -> Iterator[np.ndarray]:
        """Those of each batch of the shard, as float32 `[B, K, D]`."""

        def prepare(samples: list[Sample]) -> _Batch:
            return self._prepared([self._fit(reader, sample) for sample in samples])

        return map(self._views_of, prepared_batches(reader, shard, prepare, self._batch_size, self.device))

    def texts(self, texts: Sequence[str]) -> np.ndarray:
        """Float32 features `[N, D]` for `cosines`. They are embeddings once they are normalized."""

        def read(places: list[int]) -> np.ndarray:
            return self._checked(self._read([texts[place] for place in places]), len(places))

        with self._running():
            return self._texts.recall(texts, read, _TEXTS_AT_ONCE, order=len) if texts else self._none()

    def cosines(self, views: np.ndarray, texts: np.ndarray) -> np.ndarray:
        """`[samples, texts]`"""
        with inference(self.device):
            tensors = (torch.tensor(each, device=self.device) for each in (views, texts))
            return self._compare(*tensors).float().cpu().numpy()

    def _fit(self, reader: Selection, sample: Sample) -> np.ndarray:
        """A sample's frames, as `_see` takes them. It runs in another thread."""
        return self._resize(frames_of(reader, sample))

    def _resize(self, pictures: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _see(self, pixels: torch.Tensor) -> Any:
        """The features `[N, D]` of frames. With `sees_clips`, the views of clips `[B, T, ...]`."""
        raise NotImplementedError

    def _read(self, texts: list[str]) -> Any:
        raise NotImplementedError

    def _compare(self, views: torch.Tensor, texts: torch.Tensor) -> torch.Tensor:
        return views[:, 0] @ normalize(texts, dim=-1).T

    def _running(self) -> AbstractContextManager[None]:
        return inference(self.device)

    def _forget(self) -> None:
        self._frames, self._texts = _Memory("frames", self._progress), _Memory("texts", self._progress)

    def _prepared(self, clips: list[np.ndarray]) -> _Batch:
        pixels = np.ascontiguousarray(np.concatenate(clips))
        digests = [] if self.sees_clips else [hashlib.sha256(frame).digest() for frame in pixels]
        return pixels, list(map(len, clips)), digests

    def _views_of(self, batch: _Batch) -> np.ndarray:
        with self._running():
            return self._views(*batch)

    def _views(self, pixels: np.ndarray, counts: list[int], digests: list[bytes]) -> np.ndarray:
        if self.sees_clips:
            clips = torch.from_numpy(pixels).unflatten(0, (len(counts), -1))
            views = self._checked(self._see(clips.to(self.device)), len(counts))
            views = views.reshape(len(counts), -1, views.shape[-1])
            views[:, 0] = unit(views[:, 0])
            return views

        def see(places: list[int]) -> np.ndarray:
            frames = torch.from_numpy(pixels if len(places) == len(pixels) else pixels[places])
            return unit(self._checked(self._see(frames.to(self.device)), len(places)))

        size = _FRAMES_ON_A_CPU if self.device.type == "cpu" else len(pixels)
        sums = np.add.reduceat(self._frames.recall(digests, see, size), np.cumsum([0, *counts[:-1]]))
        return unit(sums)[:, None]

    def _none(self) -> np.ndarray:
        if self._width is None:
            self._checked(self._read(["a"]), 1)
        return np.empty((0, self._width or 0), np.float32)

    def _checked(self, features: Any, count: int) -> np.ndarray:
        shape = list(getattr(features, "shape", ()))
        if len(shape) != 2 + (self.adapts_texts and len(shape) == 3) or shape[0] != count:
            found = shape or f"a {type(features).__name__}"
            raise UsageError(f"{self.name} gives {found} for {count} inputs; it must give [{count}, D]")
        if shape[-1] != (self._width or shape[-1]):
            raise UsageError(f"{self.name} gives vectors of {self._width} values, and of {shape[-1]}")
        self._width = shape[-1]
        values = torch.as_tensor(features).detach().to("cpu", torch.float32, copy=True).numpy()
        if not np.isfinite(values).all():
            raise PrepError(f"{self.name} gives values that are not numbers, in {self.precision}")
        return values


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


class _Memory:
    """The vectors of the inputs that were met last."""

    def __init__(self, unit: str, progress: Progress) -> None:
        self._unit, self._progress = unit, progress
        self._known: OrderedDict[Hashable, np.ndarray] = OrderedDict()

    def recall(
        self,
        keys: Sequence[Any],
        make: Callable[[list[int]], np.ndarray],
        size: int,
        order: Callable[[Any], int] = lambda _: 0,
    ) -> np.ndarray:
        """A vector for each key. `make` gives those at up to `size` places that hold new ones."""
        places = {key: place for place, key in enumerate(keys) if key not in self._known}
        new = sorted(places, key=order)
        for first in range(0, len(new), size):
            some = new[first : first + size]
            with self._progress.within(f"{first}/{len(new)} {self._unit} of this batch" * (len(new) > size)):
                made = make([places[key] for key in some])
            self._known.update(zip(some, map(np.copy, made), strict=True))
        vectors = np.stack([self._known[key] for key in keys])
        for key in keys:
            self._known.move_to_end(key)
        while len(self._known) > _REMEMBERED:
            self._known.popitem(last=False)
        return vectors
