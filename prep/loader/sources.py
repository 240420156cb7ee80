"""The datasets that a loader reads, which of their samples count, and how often each comes."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from prep.dataset.reader import Selection
from prep.errors import UsageError
from prep.loader.captions import OWN, Captions, DrawnTexts
from prep.loader.distinct import Distinct, numbered
from prep.loader.mixture import Lap, Mixture, WeightedLap
from prep.processor.processor import Processor
from prep.processor.view import GEOMETRY, View
from prep.recipe import Recipe
from prep.text.pretrained import TOKENIZER_FILES

if TYPE_CHECKING:
    from prep.columns.table import SampleTable

Location = str | os.PathLike[str]
Datasets = Location | Mapping[Any, float]  # one, or each with its weight
_MOST_IN_A_LAP = 2**48


class Sources:
    """The options are `Loader`'s. `recipe` has what the datasets share: tokens and normalization."""

    def __init__(
        self,
        datasets: Datasets,
        evaluate: bool,
        *,
        where: str | None,
        weights: str | None,
        distinct: str | Sequence[str] | None,
        captions: Mapping[str, float] | bool | None,
        mean: Sequence[float] | None,
        std: Sequence[float] | None,
        cache: Location | None,
        cache_gb: float,
    ) -> None:
        self.mixed = isinstance(datasets, Mapping)
        locations: list[Any] = list(datasets) if isinstance(datasets, Mapping) else [datasets]
        if not locations or not all(isinstance(location, str | os.PathLike) for location in locations):
            raise UsageError(
                f"the dataset is {datasets!r:.80}; give a folder or URL, or a dict of those with weights"
            )
        distinct = [] if distinct is None else distinct if isinstance(distinct, list | tuple) else [distinct]  # type: ignore[list-item]
        asked = [("where", where), ("weights", weights), *(("distinct", one) for one in distinct)]
        for name, expression in asked:
            if not isinstance(expression, str) and (expression is not None or name == "distinct"):
                raise UsageError(f"{name} is {expression!r:.80}; it must be an expression, as text")

        self.readers = [Selection(location, cache=cache, cache_gb=cache_gb) for location in locations]
        self.recipes = [reader.recipe for reader in self.readers]
        self.names = " and ".join(reader.store.root for reader in self.readers)
        self._statistics = {key: one for key, one in (("mean", mean), ("std", std)) if one is not None}
        self.recipe = self.recipes[0].replace(**self._statistics)
        for reader in self.readers[1:]:
            _require_alike(self.readers[0], reader, ("context_length", "text_style"))
            _require_alike(
                self.readers[0], reader, [key for key in ("mean", "std") if key not in self._statistics]
            )

        times: list[np.ndarray | None] = [None] * len(self.readers)
        values: list[list[np.ndarray]] = []
        if any(expression is not None for _, expression in asked):
            found = [ask_rules(reader, where, weights, distinct) for reader in self.readers]
            self.readers, times, values = map(list, zip(*found, strict=True))
        self.captions = Captions(self.readers, captions)
        shares = list(datasets.values()) if isinstance(datasets, Mapping) else None
        laps = [Lap(len(reader)) for reader in self.readers]
        self.uncaptioned = 0  # the samples that training leaves out for that reason
        for dataset, own in enumerate([] if evaluate else times):
            if (lacking := self.captions.lacking(dataset)).any():
                self.uncaptioned += int(lacking.sum())
                own = ~lacking * (1.0 if own is None else own)
            if own is not None:
                laps[dataset] = WeightedLap(own, dataset)
            if own is not None and not laps[dataset].size:
                root = self.readers[dataset].store.root
                raise UsageError(
                    f"weights {weights!r} add up to {own.sum():g} in {root}: no sample would come"
                )
        self.mixture = Mixture(laps, shares)
        self.distinct, self._texts = None, None
        if distinct and not evaluate:
            groups = [numbered(np.concatenate(parts)) for parts in zip(*values, strict=True)]
            if any(map(_is_caption, distinct)) and self.captions.has_choice():
                self._texts = DrawnTexts(self.readers, self.captions)
            self.distinct = Distinct(self.mixture, distinct, groups, self._texts)

    @cached_property
    def fingerprint(self) -> str:
        """It changes with anything that moves a sample to another position."""
        prints = [reader.fingerprint for reader in self.readers]
        weighted = [lap for lap in self.mixture.laps if isinstance(lap, WeightedLap)]
        rules = [one for lap in weighted for one in (lap.starts, lap.fractions)]
        rules += self.distinct.groups if self.distinct else []
        rules += [self._texts.weights, self._texts.starts, self._texts.groups] if self._texts else []
        if len(prints) == 1 and not rules:
            return prints[0]
        digest = hashlib.sha256(" ".join(map(str, prints + self.mixture.shares)).encode())
        for rule in rules:
            digest.update(rule.data)
        return digest.hexdigest()[:16]

    def processor(self, frames: int, size: int, fps: float | None, resizes: bool) -> Processor:
        """It fits videos as the first dataset of videos did, and images as the first dataset of images."""
        videos = min(self.readers, key=lambda reader: reader.recipe.frames == 1)
        images = min(self.recipes, key=lambda recipe: recipe.frames != 1)
        # Photos are repeated for a model of videos, and say nothing of how to take a video's frames.
        built = videos.recipe.replace(frames=frames) if videos.recipe.frames == 1 else videos.recipe
        view = View.of(built, frames, size, fps).model_copy(update={"resizes": resizes})
        if images is not videos.recipe:
            view = view.model_copy(update={"images": images.model_dump(include=set(GEOMETRY))})
        recipe = Recipe(tokenizer=videos.store.root, frames=frames, size=size, **self._statistics)
        return Processor(recipe)._with_view(view)


def ask_rules(
    reader: Selection, where: str | None, weights: str | None, distinct: Sequence[str]
) -> tuple[Selection, np.ndarray | None, list[np.ndarray]]:
    """The samples for which `where` holds, with their weights and their values for `distinct`."""
    from prep.columns.table import SampleTable  # pyarrow and DuckDB take long to import.

    with closing(SampleTable(reader)) as table:
        table.load(name for one in (where, weights, *distinct) if one for name in table.named_in(one))
        chosen = table.numbers_where(where, "where")
        if not len(chosen):
            raise UsageError(f"where {where!r:.200} holds for no sample of {reader.store.root}")
        times = (
            None
            if weights is None
            else np.nan_to_num(table.numbers("weights", weights)[chosen], posinf=np.inf)
        )
        values = [_values(table, expression)[chosen] for expression in distinct]
    if times is not None and not (times.min() >= 0 and times.sum() < _MOST_IN_A_LAP):
        odd = times.argmin() if times.min() < 0 else times.argmax()
        raise UsageError(
            f"weights {weights!r:.200} is {times[odd]:g} for {reader.sample(int(chosen[odd])).key} of"
            f" {reader.store.root}; it must be 0 or more, and the sum below {_MOST_IN_A_LAP:.1e}"
        )
    return reader if len(chosen) == len(reader) else reader.only(chosen), times, values


def _values(table: "SampleTable", expression: str) -> np.ndarray:
    """A hash of each value's text, so that datasets agree whatever their types, or 0 for NULL."""
    table.type_of("distinct", expression)
    expression = f"nullif({OWN}, '')" if _is_caption(expression) else expression
    hashes = table.groups("distinct", f"({expression}\n)::VARCHAR")
    hashes[table.numbers_where(f"({expression}\n) IS NULL", "distinct")] = 0
    return hashes


def _is_caption(expression: str) -> bool:
    return expression.strip().strip('"').lower() == OWN


def _require_alike(first: Selection, other: Selection, keys: Sequence[str]) -> None:
    both = f"{first.store.root} and {other.store.root} cannot be mixed"
    if any(first.info.files.get(name) != other.info.files.get(name) for name in TOKENIZER_FILES):
        raise UsageError(
            f"{both}: they have different tokenizers, {first.recipe.tokenizer_name} and"
            f" {other.recipe.tokenizer_name}."
            " `prep rewrite --tokenizer` makes a copy of one with the other's"
        )
    for key in keys:
        values = getattr(first.recipe, key), getattr(other.recipe, key)
        if values[0] != values[1]:
            remedy = f"say which to use with {key}=" if key in ("mean", "std") else "their tokens must agree"
            raise UsageError(f"{both}: {key} is {values[0]} and {values[1]}; {remedy}")
