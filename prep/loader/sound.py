"""The sound that goes with each chosen frame."""

import numpy as np
import torch

from prep.errors import UsageError
from prep.loader.choices import require_positive
from prep.loader.decode import Taken
from prep.loader.order import require_integer
from prep.loader.sources import Sources

_LONGEST_SECONDS = 60


class Listener:
    """Cuts a piece of one length for each frame, which starts when that frame appears."""

    def __init__(self, sources: Sources, rate: int | None, seconds: float | None, fps: float | None) -> None:
        if rate is None:
            raise UsageError("audio_seconds needs a sample rate, such as audio=16000")
        self._rate = require_integer("audio", rate, 1000, 192_000)
        self._payloads = [reader.payload if reader.recipe.audio else None for reader in sources.readers]
        if not any(self._payloads):
            raise UsageError(f"no sound was stored in {sources.names}: build with --storage mp4 --audio")
        seconds = 1 / (fps or 1) if seconds is None else require_positive("audio_seconds", seconds)
        if seconds > _LONGEST_SECONDS:
            raise UsageError(f"audio_seconds is {seconds:g}; it must be at most {_LONGEST_SECONDS}")
        self._length = max(1, round(seconds * self._rate))
        self._step = None if fps is None else round(self._rate / fps)

    def hear(self, taken: Taken) -> dict[str, torch.Tensor]:
        """`audio` is `[T, length]`. `audio_mask` is false for padding, and true for a clip's own silence."""
        audio = np.zeros((len(taken.places), self._length), np.float32)
        mask = np.zeros(audio.shape, bool)
        payload, about = self._payloads[taken.choice.dataset], taken.about
        sound = payload.sound(taken.sample, self._rate) if payload else None
        if sound is not None:
            # The encoder pads its last block, and that is not the source's sound.
            length = min(len(sound), round((about["end"] - about["start"]) * self._rate))
            starts = [round((about["timestamps"][at] - about["start"]) * self._rate) for at in taken.places]
            if self._step is not None:
                # A window's pieces follow each other without a seam, wherever the source's frames fall.
                starts = [starts[0] + number * self._step for number in range(len(starts))]
            for row, start in enumerate(starts):
                first, stop = max(start, 0), min(start + self._length, length)
                if first < stop:
                    audio[row, first - start : stop - start] = sound[first:stop]
                    mask[row, first - start : stop - start] = True
        return {"audio": torch.from_numpy(audio), "audio_mask": torch.from_numpy(mask)}
