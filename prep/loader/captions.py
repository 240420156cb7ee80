"""Which caption a sample gets: one of its own, or of a column of captions."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain, repeat
from typing import TYPE_CHECKING, Any

import numpy as np
from xxhash import xxh3_64_intdigest

from prep.dataset.reader import Selection, ahead
from prep.dataset.sample import Sample
from prep.errors import UsageError
from prep.loader.choices import Choice, require_positive
from prep.loader.distinct import numbered
from prep.loader.mixture import Draws

if TYPE_CHECKING:
    import pyarrow as pa

OWN = "caption"
_MOST_UNKNOWN = 0.2  # of the tokens. With the marks around them, wholly unknown captions have 0.25 to 0.5.


class Captions:
    """`weights` has the columns to draw from. It is empty when batches are to have no text."""

    def __init__(self, readers: Sequence[Selection], captions: Any) -> None:
        self._readers, self._length = readers, readers[0].recipe.context_length
        if captions is None or captions is True:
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
        for reader in readers if OWN in self.weights else ():
            _require_known_tokens(reader)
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
            lacking = _counts(reader) == 0
        for texts in self._texts[dataset].values():
            lacking &= np.concatenate([chunk.value_lengths().to_numpy() == 0 for chunk in texts.chunks])
        if lacking.all():
            raise UsageError(
                f"no sample of {reader.store.root} has a caption in {', '.join(self.weights)}: name the"
                " columns of captions with captions=, or pass captions=False for no text"
            )
        return lacking

    def has_choice(self) -> bool:
        """Whether any sample can get another text than its first caption."""
        if self.weights.keys() != {OWN}:
            return bool(self.weights)
        return any(_counts(reader).max() > 1 for reader in self._readers)

    def of_column(self, name: str) -> Iterator[list[str]]:
        """The texts of each sample of all the datasets."""
        from prep.columns.captions import own_captions

        for reader, columns in zip(self._readers, self._texts, strict=True):
            if name == OWN:
                shards = ahead(reader, partial(own_captions, reader), reader.shards)
                yield from ([one.text for one in own] for shard in shards for own in shard)
            elif name in columns:
                yield from chain.from_iterable(chunk.to_pylist() for chunk in columns[name].chunks)
            else:
                yield from repeat([], len(reader))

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


class DrawnTexts:
    """For `distinct`: a number for the text that `Captions.draw` will give at each of many positions."""

    def __init__(self, readers: Sequence[Selection], captions: Captions) -> None:
        self._firsts = np.cumsum([0, *map(len, readers)])
        self.weights = np.array(list(captions.weights.values()))[:, None]
        hashes, starts = array("Q"), array("q", [0])
        for texts in chain.from_iterable(map(captions.of_column, captions.weights)):
            hashes.extend(xxh3_64_intdigest(text.encode(errors="replace")) for text in texts)
            starts.append(len(hashes))
        # For each column in turn, where each sample's texts begin in `groups`.
        self.starts, self.groups = np.asarray(starts), numbered(np.asarray(hashes))

    def __call__(self, draws: Draws, seed: int) -> np.ndarray:
        numbers = draws.random(seed, 1)[:, 0].astype(np.int64)
        cells = np.arange(len(self.weights))[:, None] * self._firsts[-1]
        cells = cells + self._firsts[draws.datasets] + draws.samples
        bounds = (self.weights * (self.starts[cells + 1] > self.starts[cells])).cumsum(0)
        cells = cells[(bounds <= (numbers >> 31) / 2**32 * bounds[-1]).sum(0), np.arange(len(numbers))]
        return self.groups[self.starts[cells] + numbers % (self.starts[cells + 1] - self.starts[cells])]


def _require_known_tokens(reader: Selection) -> None:
    """Captions in another script than the tokenizer's would all give nearly the same ids."""
    counts = reader.info.counts
    if counts.unknown_tokens < max(_MOST_UNKNOWN * counts.tokens, 200):
        return
    # A view's counts are only its parent's in proportion, so some of its own samples are asked.
    numbers = np.unique(np.linspace(0, len(reader) - 1, 32, dtype=int)).tolist()
    texts = [text for one in ahead(reader, reader.sample, numbers) for text in one.description()["captions"]]
    encoded = reader.tokenizer.encode(texts or [""])
    if (share := encoded.unknown.sum() / encoded.lengths.sum()) >= _MOST_UNKNOWN:
        raise UsageError(
            f"about {share:.0%} of the tokens in {reader.store.root} are unknown to its tokenizer, so a model"
            " would not see the captions. `prep rewrite --tokenizer` makes a copy with another, such as one"
            " from `prep tokenizer train`. For the texts alone, pass captions=False and all_captions=True"
        )


def _counts(reader: Selection) -> np.ndarray:
    return np.concatenate([reader.columns(shard, ["captions"])[0].to_numpy() for shard in reader.shards])
