"""How a sample holds its frames. Each value of `Recipe.storage` has a file of that name here."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib import import_module

import numpy as np

from prep.dataset.sample import Sample
from prep.recipe import Recipe
from prep.values import Clip


class Payload(ABC):
    """The storage's file makes one with `open_payload(recipe)`. It holds nothing that changes."""

    suffixes: list[str]  # of the members that it writes
    normalized = False  # `decode` gives float16 that is ready for a model, and not uint8
    holds_jpegs = False

    @abstractmethod
    def encode(self, clip: Clip) -> dict[str, bytes]:
        """The members by suffix."""

    @abstractmethod
    def decode(self, sample: Sample, frames: Sequence[int] | None = None) -> np.ndarray:
        """The frames at these rising places, or all, as RGB `[T, H, W, 3]`. Raises `DatasetError`."""

    def pictures(self, sample: Sample, frames: Sequence[int] | None = None) -> np.ndarray:
        """The same as uint8, for people and for models with other statistics."""
        return self.decode(sample, frames)

    def jpegs(self, sample: Sample, frames: Sequence[int] | None = None) -> list[memoryview]:
        """The files of those frames, for another decoder. There are none unless it `holds_jpegs`."""
        return []

    def sound(self, sample: Sample, rate: int) -> np.ndarray | None:
        """Mono float32 from the start of the span, or None when the sample has no sound."""
        return None


def payload_for(recipe: Recipe) -> Payload:
    return import_module(f"{__name__}.{recipe.storage}").open_payload(recipe)
