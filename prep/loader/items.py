"""Everything that is made of one sample, by the options that `Loader`, `Dataset` and `stream` share."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from prep.dataset.sample import Sample
from prep.errors import UsageError
from prep.loader.choices import Choice, Chooser
from prep.loader.decode import SampleDecoder, Taken
from prep.loader.sound import Listener
from prep.loader.sources import Datasets, Location, Sources
from prep.media.cache import DEFAULT_GB
from prep.processor.processor import Processor

TIMESTAMPS, ALL_CAPTIONS, ALL_INPUT_IDS = "timestamps", "all_captions", "all_input_ids"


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
        where: str | None = None,
        weights: str | None = None,
        distinct: str | Sequence[str] | None = None,
        captions: Mapping[str, float] | bool | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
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
        self.evaluate = bool(evaluate)
        self.sources = Sources(
            datasets, self.evaluate, where=where, weights=weights, distinct=distinct, captions=captions,
            mean=mean, std=std, cache=cache, cache_gb=cache_gb,
        )  # fmt: skip
        recipes = self.sources.recipes
        self.chooser = Chooser(recipes, evaluate, crop, flip, frames, fps, scale, self.sources.mixed)
        self.decoder = SampleDecoder(recipes, self.sources.recipe, self.chooser, dtype, transform)
        self._all_captions, self._listener, self._columns = all_captions, None, None
        if audio is not None or audio_seconds is not None:
            self._listener = Listener(self.sources, audio, audio_seconds, self.chooser.fps)
        if names := self._checked(columns):
            from prep.loader.columns import Columns  # pyarrow and DuckDB take long to import.

            self._columns = Columns(self.sources.readers, names, self.sources.captions)

    @cached_property
    def processor(self) -> Processor:
        frames, size = self.chooser.frames, self.chooser.size
        if self.decoder.shape != (frames, 3, size, size):
            raise UsageError(
                f"transform changes the frames' shape to {list(self.decoder.shape)}, which a processor cannot"
                " follow: choose the shape with crop and frames"
            )
        return self.sources.processor(frames, size, self.chooser.fps, self.chooser.scale is not None)

    def take(self, sample: Sample, choice: Choice) -> Taken:
        about, captions = _description(sample), self.sources.captions
        caption, ids = captions.draw(sample, choice, about) if captions.weights else ("", None)
        return Taken(sample, choice, self.chooser.places(choice, about), about, caption, ids)

    def details(self, taken: Taken) -> dict[str, Any]:
        """An item but for its pixels. Some of its tensors are still arrays, which take less time to make."""
        sample, choice, places, about, _, ids = taken
        found: dict[str, Any] = {} if ids is None else {"input_ids": ids.astype(np.int64)}
        found |= {"keys": sample.key, TIMESTAMPS: np.array([about[TIMESTAMPS][at] for at in places], float)}
        if self.sources.mixed:
            found["datasets"] = np.array(choice.dataset, np.int64)
        if self._all_captions:
            texts, ids = self.sources.captions.every(sample, choice, about)
            found |= {ALL_CAPTIONS: texts, ALL_INPUT_IDS: torch.from_numpy(ids.astype(np.int64))}
        if self._listener:
            found |= self._listener.hear(taken)
        return found | self._columns.values(taken) if self._columns else found

    def make(self, sample: Sample, choice: Choice) -> dict[str, Any]:
        """One sample of `Loader`'s batch, under the same names."""
        decoder, taken = self.decoder, self.take(sample, choice)
        pixels = torch.empty(decoder.shape, dtype=decoder.dtype, device="cpu")
        decoder.normalize(decoder.pixels(taken), decoder.places_in(pixels))
        return {"pixel_values": pixels} | {
            name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value
            for name, value in self.details(taken).items()
        }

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


def collate(items: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Join items of `Dataset` or `stream` into a batch, as a `DataLoader`'s or the Trainer's collator.

    Tensors are stacked. Text, missing values and each sample's own number of captions stay in lists.
    """
    return {name: _joined(name, [item[name] for item in items]) for name in (items[0] if items else ())}


def refuse_distinct(caller: str, options: Mapping[str, Any]) -> None:
    if options.get("distinct") is not None:
        raise UsageError(f"distinct is a rule for batches, which {caller} does not make: use prep.Loader")


def _joined(name: str, values: list[Any]) -> Any:
    if all(isinstance(value, np.ndarray) for value in values):
        return torch.from_numpy(np.array(values))
    if name == ALL_INPUT_IDS or not all(isinstance(value, torch.Tensor) for value in values):
        return values
    # In a worker, this stacks straight into shared memory.
    return torch.utils.data.default_collate(values)


def _description(sample: Sample) -> dict[str, Any]:
    try:
        about = sample.description()
        if about[TIMESTAMPS]:
            return about
    except (ValueError, LookupError, TypeError):
        pass
    raise sample.damaged("has a bad json")
