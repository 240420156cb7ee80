"""Which caption a sample gets: one of its own, or of a column of captions."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from prep.dataset.reader import Selection
from prep.dataset.sample import Sample
from prep.errors import UsageError
from prep.loader.choices import Choice, require_positive

if TYPE_CHECKING:
    import pyarrow as pa

OWN = "caption"


class Captions:
    """`weights` has the columns to draw from. It is empty when batches are to have no text."""

    def __init__(self, readers: Sequence[Selection], captions: Any) -> None:
        self._readers, self._length = readers, readers[0].recipe.context_length
        if captions is None:
            captions = {OWN: 1} if any(reader.info.counts.captions for reader in readers) else False
        captions = {captions: 1} if isinstance(captions, str) else captions
        named = isinstance(captions, Mapping) and captions and all(isinstance(name, str) for name in captions)
        if not named and captions is not False:
            raise UsageError(
                f"captions is {captions!r:.80}; it must be columns with their weights, as {{'caption': 3,"
                " 'generated_caption': 1}, or False for no text"
            )
        self.weights = {
            name.lower(): require_positive(f"the weight of captions {name!r}", weight)
            for name, weight in (captions or {}).items()
            if weight != 0 or not any(captions.values())
        }
        self._texts: list[dict[str, pa.ChunkedArray]] = [{} for _ in readers]
        if others := [name for name in self.weights if name != OWN]:
            from prep.loader.columns import caption_texts  # pyarrow and DuckDB take long to import.

            self._texts = caption_texts(readers, others)
            readers[0].tokenizer  # noqa: B018  It is loaded once here, and not by each worker.

    def columns(self, dataset: int) -> list[str]:
        """Those of the columns that this dataset has."""
        return [name for name in self.weights if name == OWN or name in self._texts[dataset]]

    def lacking(self, dataset: int) -> np.ndarray:
        """True for each sample that has no caption in any of the columns."""
        reader = self._readers[dataset]
        if not self.weights or (OWN in self.weights and not reader.info.counts.uncaptioned):
            return np.zeros(0, bool)
        lacking = np.ones(len(reader), bool)
        if OWN in self.weights:
            counts = (reader.columns(shard, ["captions"])[0].to_numpy() for shard in reader.shards)
            lacking = np.concatenate(list(counts)) == 0
        for texts in self._texts[dataset].values():
            lacking &= np.concatenate([chunk.value_lengths().to_numpy() == 0 for chunk in texts.chunks])
        if lacking.all():
            raise UsageError(
                f"no sample of {reader.store.root} has a caption in {', '.join(self.weights)}: name the"
                " columns of captions with captions=, or pass captions=False for no text"
            )
        return lacking

    def draw(self, sample: Sample, choice: Choice, about: dict[str, Any]) -> tuple[int | str, np.ndarray]:
        """A text, or the place of one of the sample's own, and its ids. Without any, it is the empty text."""
        if self.weights.keys() != {OWN}:
            found = [(name, texts) for name in self.weights if (texts := self._of(name, choice, about))]
            if not found:
                return self._encoded("")
            # The number's highest bits choose among the columns that the sample has, and the others in one.
            bounds = list(accumulate(self.weights[name] for name, _ in found))
            name, texts = found[bisect_right(bounds, (choice.caption >> 31) / 2**32 * bounds[-1])]
            if name != OWN:
                return self._encoded(texts[choice.caption % len(texts)])
        own = sample.tokens(self._length)
        return (choice.caption % len(own), own[choice.caption % len(own)]) if len(own) else self._encoded("")

    def every(self, sample: Sample, choice: Choice, about: dict[str, Any]) -> tuple[list[str], np.ndarray]:
        """All the texts that could be drawn, and their ids."""
        if self.weights.keys() <= {OWN}:
            return about["captions"], sample.tokens(self._length)
        texts = [text for name in self.weights for text in self._of(name, choice, about)]
        return texts, self._readers[0].tokenizer.encode(texts).ids

    def _encoded(self, text: str) -> tuple[str, np.ndarray]:
        return text, self._readers[0].tokenizer.encode([text]).ids[0]

    def _of(self, name: str, choice: Choice, about: dict[str, Any]) -> list[str]:
        if name == OWN:
            return about["captions"]
        texts = self._texts[choice.dataset].get(name)
        return [] if texts is None else texts[choice.number].as_py()
