"""A model that prep loads itself, and may therefore run in a lower precision."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from prep.annotate.annotator import evenly_spaced
from prep.annotate.encoders.encoder import Captions, Encoder, unit
from prep.annotate.layers import quicker_precisions, use_packed_weights
from prep.annotate.models import placed
from prep.annotate.options import ModelOptions
from prep.dataset.reader import Selection
from prep.errors import PrepError
from prep.progress import Progress

_CHECKED = 8, 64  # frames or clips, and as many texts: between these, one for every 50 samples
_LEAST_COSINE = 0.998  # of each of those, which leaves a margin for the others to keep 0.995
_FEW = 32  # With fewer, the check takes longer than it saves.


class LoadedEncoder(Encoder):
    def __init__(
        self, name: str, load: Callable[[torch.dtype], Any], options: ModelOptions, progress: Progress
    ) -> None:
        self._load_in = partial(placed, load, options.device, progress=progress)
        self._options = options
        super().__init__(name, torch.device("cpu"), torch.float32, options.batch_size, progress)
        self._use("float32" if options.precision == "auto" else options.precision)

    def hasten(self, reader: Selection, *, frames: bool, captions: Captions | None) -> None:
        size = len(reader.whole) * (reader.recipe.frame_count if frames and not self.sees_clips else 1)
        is_open = self._options.precision == "auto" and size >= _FEW
        if not (is_open and (quicker := quicker_precisions(self._model, self.device))):
            return
        count = int(np.clip(len(reader) // 50, *_CHECKED))
        numbers = evenly_spaced(len(reader), count) if frames else []
        clips = [self._fit(reader, reader.sample(number)) for number in numbers]
        if not self.sees_clips:  # The mean of a clip's frames is closer than each of them.
            clips = [clip[None, len(clip) // 2] for clip in clips]
        texts = _some_texts(reader, captions, count) if captions else []
        if not clips and not texts:
            return

        def vectors() -> np.ndarray:
            with self._progress.within(f"trying {self.precision} on some samples"):
                batches = (clips[at : at + self._batch_size] for at in range(0, len(clips), self._batch_size))
                seen = [self._views_of(self._prepared(batch))[:, 0] for batch in batches]
                return np.concatenate(seen + ([unit(self.texts(texts))] if texts else []))

        exact = vectors()
        for precision in quicker:
            self._use(precision)
            with suppress(PrepError):  # It overflows.
                if (cosine := (vectors() * exact).sum(1).min()) >= _LEAST_COSINE:
                    self._progress.note(f"{precision} agrees with float32, at a cosine of {cosine:.4f}.")
                    return
            self._progress.note(f"{precision} is too far from float32 for this model and these samples.")
        self._use("float32")

    def _use(self, precision: str) -> None:
        self._model: Any = None  # Two may not fit in memory.
        self._model = self._load_in(precision)
        if precision == "float32":
            use_packed_weights(self._model)
        weights = next(self._model.parameters())
        self.device, self.dtype, self.precision = weights.device, weights.dtype, precision
        self._forget()


def _some_texts(reader: Selection, captions: Captions, count: int) -> list[str]:
    """Short and long ones, of the first shard that has any."""
    for shard in reader.shards:
        if texts := {one.text for own in captions(shard) for one in own}:
            rising = sorted(sorted(texts), key=len)
            return [rising[at] for at in evenly_spaced(len(rising), count)]
    return []
