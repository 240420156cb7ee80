"""Writing a new dataset from the bytes of another's samples, with their annotations."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prep.builder.plan.inherited import inherit
from prep.columns.manifest import ORIGIN
from prep.columns.sources import MANIFEST, AnnotatedColumns
from prep.curate.table import SampleTable, arrow_numbers
from prep.dataset.annotations import Annotation, Origin, annotations_of
from prep.dataset.commit import commit
from prep.dataset.info import MARKS, SHARD_FOLDERS, DatasetInfo, ShardInfo
from prep.dataset.lock import locked
from prep.dataset.reader import DatasetReader
from prep.dataset.sample import Sample
from prep.dataset.table import SampleRow
from prep.dataset.writer import ShardWriter
from prep.media.store import Store
from prep.recipe import Recipe
from prep.text.tokenizer import Tokenizer

PAIRS_FILE = "pairs.parquet"
ADDED_CAPTIONS = "added_captions"  # In `selection`: how many more captions than rows the samples hold.


class Copied(NamedTuple):
    packed: bytes
    row: SampleRow
    description: dict[str, Any]


def unchanged(sample: Sample, row: SampleRow) -> Copied:
    return Copied(sample.packed, row, sample.description())


@dataclass
class Copy:
    """What the new dataset is to be."""

    job: str  # the command's verb
    numbers: np.ndarray  # of its samples in the old one, rising
    record: dict[str, Any]  # how it was made
    recipe: Recipe
    tokenizer: Tokenizer
    files: Mapping[str, bytes]  # config.json and the tokenizer's
    annotations: list[AnnotatedColumns]
    change: Callable[[Sample, SampleRow], Copied] = unchanged
    settings: dict[str, Any] = field(default_factory=dict)  # what an append must have that it had not before
    pairs: pa.Table | None = None


def write_copy(table: SampleTable, new: Store, copy: Copy) -> DatasetInfo:
    reader, progress, size = table.reader, table.progress, copy.recipe.shard_size
    counts: Counter[str] = Counter()
    shards: list[ShardInfo] = []
    # A column must not change its type, or vanish, because the samples that decided it were left out.
    types = table.manifest.types if table.manifest.are_at_hand() else {}
    carried = [_Carried(reader, source.annotation) for source in copy.annotations]
    rows_held = 0
    with (
        locked(new, copy.job, progress) as lock,
        progress.stage("Copying", "samples", len(copy.numbers)) as stage,
    ):
        _clear(new)
        samples = stage.counting(_samples(reader, copy))
        for first in range(0, len(copy.numbers), size):
            captions, keys, extras = [], [], []
            with ShardWriter(new, len(shards)) as writer:
                for packed, row, about in islice(samples, size):
                    writer.add(packed, row)
                    captions += about["captions"]
                    keys.append(row.key)
                    extras.append((about["rows"][0], about["extra"][0]))
                    rows_held += len(set(about["rows"]))
                lock.check()
                shards.append(writer.finish())
            counts.update(copy.tokenizer.encode(captions).counts())
            if types or any(extra != "{}" for _, extra in extras):
                Annotation(new, MANIFEST).write(shards[-1], ORIGIN, table.manifest.table(keys, extras, types))
            for one in carried:
                one.write(new, shards[-1], copy.numbers[first : first + size])
        for source, one in zip(copy.annotations, carried, strict=True):
            if one.left_without:
                progress.tell(
                    f"{source.annotation.name} is unfinished in {reader.store.root}, so {one.left_without:,}"
                    " samples were copied without it: finish it in the copy, or finish it and copy again."
                )
        if copy.pairs is not None:
            with new.create(PAIRS_FILE) as file:
                pq.write_table(copy.pairs, file, compression="zstd")
        inherit(reader, new, len(shards), copy.settings)

        old, record = reader.info, {"from": reader.store.root} | copy.record
        held_before = old.counts.captions - old.selection.get(ADDED_CAPTIONS, 0)
        counts["unselected"] = old.counts.unselected + held_before - rows_held
        if added := counts["captions"] - rows_held:
            record[ADDED_CAPTIONS] = added
        changes = {"recipe": copy.recipe, "counts": old.counts.model_copy(update=counts), "selection": record}
        info = commit(
            lock, old.model_copy(update=changes | {"shards": shards}), copy.files, reader.rejections()
        )
        new.remove(MARKS[copy.job])
    return info


def _clear(new: Store) -> None:
    """A copy that was stopped may have kept other samples, so its files go."""
    annotations = {annotation.folder: SHARD_FOLDERS["tables"] for annotation in annotations_of(new)}
    for folder, pattern in (SHARD_FOLDERS | annotations | {"": PAIRS_FILE}).items():
        new.remove_matching(folder, pattern)


def _by_shard(
    reader: DatasetReader, numbers: np.ndarray, starts: np.ndarray
) -> Iterator[tuple[ShardInfo, Any]]:
    """Each shard that holds some of these rising numbers, and their places in it."""
    at = 0
    while at < len(numbers):
        which = starts.searchsorted(numbers[at], "right") - 1
        after = numbers.searchsorted(starts[which + 1])
        yield reader.shards[which], numbers[at:after] - starts[which]
        at = int(after)


def _samples(reader: DatasetReader, copy: Copy) -> Iterator[Copied]:
    for shard, places in _by_shard(reader, copy.numbers, np.array(reader.starts)):
        rows = reader.table(shard)
        for place, sample in zip(places, reader.samples(shard, places.tolist()), strict=True):
            yield copy.change(sample, rows[place])


class _Carried:
    """An annotation goes to each new shard whose samples all have it. An unfinished one stays so."""

    def __init__(self, reader: DatasetReader, annotation: Annotation) -> None:
        self._reader, self._annotation, self._starts = reader, annotation, np.array(reader.starts)
        self.left_without = 0  # samples

    def write(self, new: Store, shard: ShardInfo, numbers: np.ndarray) -> None:
        origin: Origin | None = None
        parts = []
        for old, places in _by_shard(self._reader, numbers, self._starts):
            if not (found := self._annotation.read(old)) or found[0] != (origin := origin or found[0]):
                self.left_without += len(numbers)
                return
            parts.append(found[1].take(arrow_numbers(places)))
        columns = pa.concat_tables(parts, promote_options="permissive").combine_chunks()
        Annotation(new, self._annotation.name).write(shard, origin or {}, columns)
