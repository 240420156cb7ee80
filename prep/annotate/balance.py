"""`prep balance`: a weight for each sample that thins out the common concepts, by MetaCLIP's rule.

A concept that stands in the captions of n samples, as whole words, has the share `min(1, cap / n)`. A
sample's weight is `1 - product(1 - share)` over its concepts, and 0 when it has none.

Captions are matched once. Their matches wait in a temporary file until every concept has been counted, so
memory holds only the concepts.
"""

import hashlib
import json
import tempfile
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, pairwise, repeat
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex

from prep.annotate.annotator import Annotator
from prep.annotate.options import BalanceOptions, JobOptions
from prep.annotate.run import annotate_dataset
from prep.columns.captions import CaptionColumns, own_captions
from prep.columns.table import SampleTable
from prep.dataset.info import ShardInfo
from prep.dataset.origin import Origin
from prep.dataset.reader import Selection, ahead
from prep.errors import UsageError
from prep.media.files import open_stored, reading, suffix
from prep.media.locations import absolute
from prep.progress import Progress

_TAIL = 0.06  # the share of all matches that the default cap leaves in concepts below it
_TEXTS_AT_ONCE = 100_000
# A word is a run of letters and digits, or one character of a script that is written without spaces. Any
# other sign stands alone, so `C++` is not `C`, and `hot, dog` is not `hot dog`. An underscore is a space.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"
_WORD = regex.compile(rf"(?V1){_UNSPACED}\p{{M}}*|[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]+|[^\s_\p{{Cf}}]")


@dataclass(frozen=True)
class BalanceResult:
    samples: int
    unmatched: int  # samples with no concept, whose weight is 0
    epoch: float  # the sum of the weights
    concepts: int  # that matched
    capped: int  # concepts with more samples than the cap
    cap: int
    name: str
    commonest: tuple[tuple[str, int], ...]


class Concepts:
    """Finds a list's concepts in texts, or else each word of the texts as a concept.

    The concepts are a tree of numbered words, which all texts walk together, a word at a step. That is
    several times as fast as an Aho-Corasick automaton of characters, whose states do not fit in any cache.
    """

    def __init__(self, listed: Sequence[str] | None) -> None:
        self._numbers: dict[str, int] = defaultdict(count().__next__)
        self._listed, self._learning = listed, True
        # Each node's key, and the concept that it ends. At the first level, a word's number is its node's.
        self._levels: list[tuple[pa.Array, np.ndarray]] = []
        if listed is None:
            return
        words, owners = self._words(pa.array(listed, pa.large_string()))
        self._learning, lengths = False, np.bincount(owners, minlength=len(listed))
        at, concepts = (lengths.cumsum() - lengths)[lengths > 0], np.flatnonzero(lengths)
        keys, nodes = np.arange(len(self._numbers)), words[at]
        while len(at):
            if self._levels:
                keys, nodes = np.unique(nodes * len(self._numbers) + words[at], return_inverse=True)
            ends, last = np.full(len(keys), -1), lengths[concepts] == len(self._levels) + 1
            ends[nodes[last]] = concepts[last]
            self._levels.append((pa.array(keys), ends))
            at, concepts, nodes = at[~last] + 1, concepts[~last], nodes[~last]

    @property
    def names(self) -> Sequence[str]:
        return list(self._numbers) if self._listed is None else self._listed

    def __len__(self) -> int:
        return len(self._numbers if self._listed is None else self._listed)

    def find(self, texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """The text and the concept of each match."""
        words, owners = self._words(texts)
        at = np.flatnonzero(words >= 0)
        if self._listed is None:
            return owners[at], words[at]
        words, owners = np.append(words, -1), np.append(owners, -1)
        goes_on = (words[1:] >= 0) & (owners[1:] == owners[:-1])
        nodes, found = words[at], list[np.ndarray]()
        for keys, ends in self._levels:
            if found:
                further = np.flatnonzero(goes_on[at])
                at = at[further] + 1
                nodes = pc.index_in(nodes[further] * len(self._numbers) + words[at], keys)
                known = np.flatnonzero((nodes := nodes.fill_null(-1).to_numpy()) >= 0)
                at, nodes = at[known], nodes[known].astype(np.int64)
            ended = np.flatnonzero((concepts := ends[nodes]) >= 0)
            found.append(np.stack([owners[at[ended]], concepts[ended]]))
        return tuple(np.hstack(found))

    def _words(self, texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Each word's number, or -1, and its text. Each different piece between spaces is read once."""
        texts = pc.ascii_lower(texts)
        for sign in ".,":
            texts = pc.replace_substring(texts, sign, f" {sign} ")
        split = pc.ascii_split_whitespace(texts)
        found = split.flatten().dictionary_encode()
        pieces, plain = found.dictionary, pc.ascii_is_alnum(found.dictionary)
        simple = pieces.filter(plain).to_numpy(zero_copy_only=False).tolist()
        others = list(map(self._split, pieces.filter(pc.invert(plain)).to_pylist()))
        every = chain(simple, *others)
        numbers = (
            map(self._numbers.__getitem__, every)
            if self._learning
            else map(self._numbers.get, every, repeat(-1))
        )
        bounds = np.concatenate([np.arange(len(simple)), np.cumsum([len(simple), *map(len, others)])])
        lists = pa.LargeListArray.from_arrays(bounds, np.fromiter(numbers, np.int32))
        places = np.argsort(np.argsort(~plain.to_numpy(zero_copy_only=False), kind="stable"), kind="stable")
        words = lists.take(places).take(found.indices)
        lengths = np.diff(words.offsets.to_numpy()[split.offsets.to_numpy()])
        return words.values.to_numpy().astype(np.int64), np.arange(len(texts)).repeat(lengths)

    def _split(self, piece: str) -> list[str]:
        words = _WORD.findall(unicodedata.normalize("NFKC", piece).casefold())
        return words if self._listed else [word for word in words if word[0].isalnum()]


def balance_dataset(reader: Selection, options: BalanceOptions, progress: Progress) -> BalanceResult:
    """A weight depends on all captions, so each run replaces the column of an earlier one."""
    listed = None if options.concepts is None else _read_concepts(options.concepts, options.encoding)
    with ExitStack() as stack:
        columns = None
        if options.captions:
            table = stack.enter_context(closing(SampleTable(reader, progress)))
            columns = CaptionColumns(table, options.captions)
        file = stack.enter_context(tempfile.TemporaryFile(prefix="prep-"))
        with progress.stage("Matching", "samples", len(reader)) as stage:
            concepts, counts, offsets = Concepts(listed), np.zeros(0, np.int64), {}
            texts = ahead(reader, partial(_texts, reader, columns), reader.shards)
            for shard, matches in _matches(concepts, zip(reader.shards, texts, strict=True)):
                if len(concepts) > len(counts):
                    counts = np.pad(counts, (0, len(concepts)))
                np.add.at(counts, matches[1], 1)
                offsets[shard.name] = file.tell(), file.write(matches.tobytes())
                stage.advance(shard.samples)
        if not counts.any():
            what = "a word" if listed is None else f"a concept of {options.concepts}"
            raise UsageError(f"no caption of {reader.store.root} holds {what}")
        cap = options.cap or _default_cap(counts)
        with np.errstate(divide="ignore"):
            missed = np.log1p(-np.minimum(1, cap / counts))  # the logarithm of 1 - share

        origin: Origin = {
            "kind": "balance",
            "concepts": options.concepts and absolute(options.concepts),
            "cap": cap,
        }
        origin |= {"captions": list(options.captions), "counts": hashlib.sha256(counts.data).hexdigest()[:16]}
        name, epoch, unmatched = options.name, 0.0, 0

        def work(shard: ShardInfo) -> Iterator[pa.Table]:
            nonlocal epoch, unmatched
            own = _weights(file, offsets, missed, shard)
            epoch, unmatched = epoch + float(own.sum()), unmatched + int((own == 0).sum())
            yield pa.table({name: own})

        annotator = Annotator(name, origin, (name,), lambda *_: work, "balance", "Writing")
        annotate_dataset(reader, annotator, JobOptions.model_validate({"replace": True}), progress)
    names, order = concepts.names, np.argsort(-counts, kind="stable")[:5].tolist()
    commonest = tuple((names[one], int(counts[one])) for one in order if counts[one])
    found, capped = int((counts > 0).sum()), int((counts > cap).sum())
    return BalanceResult(len(reader), unmatched, epoch, found, capped, cap, name, commonest)


def _read_concepts(location: str, encoding: str) -> list[str]:
    """A concept on each line, or a JSON list of them, which is how MetaCLIP publishes its own."""
    with reading(location := absolute(location)), open_stored(location) as file:
        text = file.read().decode(encoding).removeprefix("\ufeff")
        listed = json.loads(text) if suffix(location) == ".json" else text.splitlines()
    if not isinstance(listed, list) or not all(isinstance(one, str) for one in listed):
        raise UsageError(f"{location} must hold a list of concepts, each as text")
    listed = [one.encode(errors="replace").decode().strip() for one in listed]
    if not any(map(_WORD.search, listed)):
        raise UsageError(f"{location} has no concepts")
    return listed


def _texts(reader: Selection, columns: CaptionColumns | None, shard: ShardInfo) -> pa.Array:
    """A list of captions for each sample. Where each has one of its own, the build's table holds them all."""
    if columns is None:
        firsts, counts = reader.columns(shard, ["caption", "captions"]).columns
        if counts.to_numpy().max() <= 1:
            texts = firsts.combine_chunks().cast(pa.large_string())
            return pa.LargeListArray.from_arrays(np.arange(len(texts) + 1), texts)
    samples = columns.of(shard) if columns else own_captions(reader, shard)
    return pa.array([[one.text for one in own] for own in samples], pa.large_list(pa.large_string()))


def _matches(
    concepts: Concepts, shards: Iterator[tuple[ShardInfo, pa.Array]]
) -> Iterator[tuple[ShardInfo, np.ndarray]]:
    """Each shard's different pairs of a sample and a concept, as two rows."""
    while True:
        held, parts, size = [], [], 0
        for shard, lists in shards:
            held.append(shard)
            parts.append(lists)
            if (size := size + len(lists.values)) >= _TEXTS_AT_ONCE:
                break
        if not held:
            return
        samples = pa.concat_arrays(parts)
        texts, found = concepts.find(samples.flatten())
        pairs = np.sort(samples.value_parent_indices().to_numpy()[texts] << 32 | found)
        pairs, starts = pairs[np.diff(pairs, prepend=-1) != 0], np.cumsum([0, *(one.samples for one in held)])
        for shard, start, bounds in zip(
            held, starts, pairwise(pairs.searchsorted(starts << 32)), strict=False
        ):
            some = pairs[slice(*bounds)]
            yield shard, np.stack([(some >> 32) - start, some]).astype(np.uint32)


def _default_cap(counts: np.ndarray) -> int:
    """The count of the concept at which the matches, rarest first, reach their share."""
    rising = np.sort(counts)
    return int(rising[rising.cumsum().searchsorted(_TAIL * rising.sum())])


def _weights(
    file: IO[bytes], offsets: dict[str, tuple[int, int]], missed: np.ndarray, shard: ShardInfo
) -> np.ndarray:
    start, size = offsets[shard.name]
    file.seek(start)
    samples, concepts = np.frombuffer(file.read(size), np.uint32).reshape(2, -1)
    return np.abs(np.expm1(np.bincount(samples, missed[concepts], shard.samples)))
