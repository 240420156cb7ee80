"""The datasets that a loader reads: one, or several that one model can learn from together."""

import hashlib
import os
from collections.abc import Mapping
from typing import Any

from prep.dataset.info import REJECTED_FILE
from prep.dataset.reader import DatasetReader
from prep.errors import UsageError
from prep.loader.mixture import Mixture
from prep.processor.processor import Processor
from prep.processor.view import GEOMETRY, View
from prep.recipe import Recipe
from prep.text.settings import CONFIG_FILE

Location = str | os.PathLike[str]
Datasets = Location | Mapping[Any, float]  # one, or each with its weight


class Sources:
    def __init__(self, datasets: Datasets, cache: Location | None, cache_gb: float) -> None:
        self.mixed = isinstance(datasets, Mapping)
        locations: list[Any] = list(datasets) if isinstance(datasets, Mapping) else [datasets]
        weights = list(datasets.values()) if isinstance(datasets, Mapping) else None
        if not locations or not all(isinstance(location, str | os.PathLike) for location in locations):
            raise UsageError(
                f"the dataset is {datasets!r:.80}; give a folder or URL, or a dict of those with weights"
            )
        self.readers = [DatasetReader(location, cache=cache, cache_gb=cache_gb) for location in locations]
        self.recipes = [reader.recipe for reader in self.readers]
        self.names = " and ".join(reader.store.root for reader in self.readers)
        for reader in self.readers[1:]:
            _require_alike(self.readers[0], reader)
        self.mixture = Mixture(list(map(len, self.readers)), weights)

    @property
    def fingerprint(self) -> str:
        """It changes with anything that moves a sample to another position."""
        prints = [reader.fingerprint for reader in self.readers]
        if len(prints) == 1:
            return prints[0]
        return hashlib.sha256(" ".join(map(str, prints + self.mixture.shares)).encode()).hexdigest()[:16]

    def processor(self, frames: int, size: int, fps: float | None) -> Processor:
        """It fits videos as the first dataset of videos did, and images as the first dataset of images."""
        videos = min(self.readers, key=lambda reader: reader.recipe.frames == 1)
        images = min(self.recipes, key=lambda recipe: recipe.frames != 1)
        view = View.of(videos.recipe, frames, size, fps)
        if images is not videos.recipe:
            view = view.model_copy(update={"images": images.model_dump(include=set(GEOMETRY))})
        return Processor(Recipe(tokenizer=videos.store.root, frames=frames, size=size))._with_view(view)


def _require_alike(first: DatasetReader, other: DatasetReader) -> None:
    both = f"{first.store.root} and {other.store.root} cannot be mixed"
    remedy = "`prep rewrite --tokenizer` makes a copy of one with the other's"
    if _tokenizer_files(first) != _tokenizer_files(other):
        names = f"{first.recipe.tokenizer} and {other.recipe.tokenizer}"
        raise UsageError(f"{both}: they have different tokenizers, {names}. {remedy}")
    for key in ("context_length", "text_style", "mean", "std"):
        values = getattr(first.recipe, key), getattr(other.recipe, key)
        if values[0] != values[1]:
            what = "normalization" if key in ("mean", "std") else "tokenizers' settings"
            raise UsageError(f"{both}: their {what} must agree, and {key} is {values[0]} and {values[1]}")


def _tokenizer_files(reader: DatasetReader) -> dict[str, str]:
    files = reader.info.files
    return {name: files[name] for name in files.keys() - {CONFIG_FILE, REJECTED_FILE} if "/" not in name}
