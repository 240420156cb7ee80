"""Everything that is made of one sample, by the options that `Loader`, `Dataset` and `stream` share."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from prep.dataset.sample import Sample
from prep.errors import UsageError
from prep.loader.choices import Choice, Chooser
from prep.loader.collate import ALL_CAPTIONS, ALL_INPUT_IDS, TIMESTAMPS, WithTimestamps
from prep.loader.decode import SampleDecoder, Taken
from prep.loader.sound import Listener
from prep.loader.sources import Datasets, Location, Sources
from prep.media.cache import DEFAULT_GB
from prep.processor.processor import Processor


class Items:
    """The options are `Loader`'s, which explains them."""

    def __init__(
        self,
        datasets: Datasets,
        evaluate: bool,
        dtype: torch.dtype,
        crop: int | None,
        flip: bool,
        frames: int | None,
        *,
        fps: float | None = None,
        scale: tuple[float, float] | None = None,
        transform: Callable[[Any], Any] | None = None,
        columns: Sequence[str] | None = None,
        audio: int | None = None,
        audio_seconds: float | None = None,
        all_captions: bool = False,
        cache: Location | None = None,
        cache_gb: float = DEFAULT_GB,
    ) -> None:
        self.sources, self.evaluate = Sources(datasets, cache, cache_gb), bool(evaluate)
        recipes = self.sources.recipes
        self.chooser = Chooser(recipes, evaluate, crop, flip, frames, fps, scale, self.sources.mixed)
        self.decoder = SampleDecoder(recipes, self.chooser, dtype, transform)
        self._all_captions, self._listener, self._columns = all_captions, None, None
        if audio is not None or audio_seconds is not None:
            self._listener = Listener(self.sources, audio, audio_seconds, self.chooser.fps)
        if names := self._checked(columns):
            from prep.loader.columns import Columns  # pyarrow and DuckDB take long to import.

            self._columns = Columns(self.sources, names)
        # Programs pass the simplest batches whole to a model, which would refuse a name it does not know.
        self.lists_timestamps = (
            self.sources.mixed
            or all_captions
            or recipes[0].stores_clips
            or recipes[0].resize == "keep"
            or any(option is not None for option in (fps, scale, transform, columns))
        )

    @cached_property
    def processor(self) -> Processor:
        frames, size = self.chooser.frames, self.chooser.size
        if self.decoder.shape != (frames, 3, size, size):
            raise UsageError(
                f"transform changes a clip's shape to {list(self.decoder.shape)}, which a processor cannot"
                " follow: choose the shape with crop and frames"
            )
        return self.sources.processor(frames, size, self.chooser.fps)

    def take(self, sample: Sample, choice: Choice) -> Taken:
        about = _description(sample) if self.lists_timestamps else None
        return Taken(sample, choice, self.chooser.places(choice, about), about)

    def details(self, taken: Taken) -> dict[str, Any]:
        """An item but for its pixels and ids. Timestamps that are not listed are a function to call."""
        sample, choice, places, about = taken
        if about is None:
            # The function keeps a copy of the description, and lets go of the frames.
            kept = {
                name: memoryview(bytes(sample.members[name])) for name in sample.members.keys() & {"json"}
            }
            return {
                "keys": sample.key,
                TIMESTAMPS: partial(_find_times, Sample(*sample[:2], b"", kept), places),
            }
        found = {"keys": sample.key, TIMESTAMPS: _times(about, places)}
        if self.sources.mixed:
            found["datasets"] = torch.tensor(choice.dataset, device="cpu")
        if self._all_captions:
            ids = sample.tokens(self.decoder.recipe.context_length).astype(np.int64)
            found |= {ALL_CAPTIONS: about["captions"], ALL_INPUT_IDS: torch.from_numpy(ids)}
        if self._listener:
            found |= self._listener.hear(taken)
        return found | self._columns.values(choice) if self._columns else found

    def make(self, sample: Sample, choice: Choice) -> dict[str, Any]:
        """One sample of `Loader`'s batch, under the same names."""
        decoder, taken = self.decoder, self.take(sample, choice)
        pixels = torch.empty(decoder.shape, dtype=decoder.dtype, device="cpu")
        decoder.normalize(decoder.pixels(taken), pixels)
        input_ids = torch.from_numpy(decoder.tokens(taken).astype(np.int64))
        item = {"pixel_values": pixels, "input_ids": input_ids} | self.details(taken)
        if not self.lists_timestamps:
            item = WithTimestamps(item)
            item.find = item.pop(TIMESTAMPS)
        return item

    def _checked(self, columns: Any) -> list[str]:
        names = [] if columns is None else [columns] if isinstance(columns, str) else columns
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise UsageError(f"columns is {columns!r}; it must be a list of names")
        taken = {"pixel_values", "input_ids", "keys", ALL_CAPTIONS, ALL_INPUT_IDS}
        taken |= {"datasets"} if self.sources.mixed else set()
        taken |= {"audio", "audio_mask"} if self._listener else set()
        if clash := taken.intersection(names):
            raise UsageError(f"columns has {min(clash)!r}, and the batch has something else of that name")
        return [name for name in names if name != TIMESTAMPS]


def _description(sample: Sample) -> dict[str, Any]:
    try:
        about = sample.description()
        if about["timestamps"]:
            return about
    except (ValueError, LookupError, TypeError):
        pass
    raise sample.damaged("has a bad json")


def _times(about: dict[str, Any], places: list[int]) -> torch.Tensor:
    return torch.from_numpy(np.array(about["timestamps"], np.float64)[places])


def _find_times(sample: Sample, places: list[int]) -> torch.Tensor:
    return _times(_description(sample), places)
