"""Single samples for torch's `DataLoader`, as the map-style and the streaming dataset both make them."""

from typing import Any

import numpy as np
import torch

from prep.dataset.sample import Sample
from prep.loader.choices import Chooser
from prep.loader.decode import SampleDecoder
from prep.loader.order import require_integer


class Items:
    """Makes what `Loader` would for the same seed and epoch, under names that collate into its batches."""

    def __init__(self, decoder: SampleDecoder, chooser: Chooser, seed: int) -> None:
        self._decoder, self._chooser = decoder, chooser
        self.seed = require_integer("seed", seed, 0)
        # Shared, so that a new epoch reaches persistent workers.
        self._epoch = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()

    @property
    def epoch(self) -> int:
        return int(self._epoch)

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(require_integer("epoch", epoch, 0))

    def make(self, number: int, sample: Sample) -> dict[str, Any]:
        decoder, chooser = self._decoder, self._chooser
        (choice,) = chooser.choose(np.array([number]), self.seed, self.epoch)
        pixels = torch.empty(chooser.frames, 3, chooser.size, chooser.size, dtype=decoder.dtype, device="cpu")
        decoder.normalize(decoder.pixels(sample, choice), pixels)
        input_ids = torch.from_numpy(decoder.tokens(sample, choice).astype(np.int64))
        return {"pixel_values": pixels, "input_ids": input_ids, "keys": sample.key}
