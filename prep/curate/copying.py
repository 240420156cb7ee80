"""Writing a new dataset from the bytes of others' samples, with their annotations."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from prep.builder.fence import BARRED_FILE, LOOKS_FILE, Fence
from prep.builder.plan.inherited import inherit
from prep.builder.videos import NAMES_FILE, Names
from prep.columns.manifest import ORIGIN
from prep.columns.sources import MANIFEST
from prep.columns.table import SampleTable
from prep.dataset import view
from prep.dataset.annotations import Annotation, annotations_of
from prep.dataset.commit import commit
from prep.dataset.info import MARKS, PAIRS_FILE, SHARD_FOLDERS, Counts, DatasetInfo, ShardInfo
from prep.dataset.lock import DatasetLock, locked
from prep.dataset.origin import Origin
from prep.dataset.reader import Selection
from prep.dataset.sample import Sample
from prep.dataset.table import SampleRow
from prep.dataset.writer import ShardWriter
from prep.media.store import Store
from prep.progress import Progress, Stage
from prep.text.tokenizer import Tokenizer

Location = str | os.PathLike[str]
ADDED_CAPTIONS = "added_captions"  # In `selection`: how many more captions than rows the samples hold.
Columns = Callable[[ShardInfo], tuple[Origin, pa.Table] | None]  # an annotation, for a shard of the chosen


@dataclass(frozen=True)
class CopyResult:
    dataset: DatasetInfo  # what the new dataset.json holds
    notes: tuple[str, ...]  # what the command would print beside its summary

    def __repr__(self) -> str:
        counts = self.dataset.counts
        return "\n".join(
            [f"Wrote {counts.samples:,} samples with {counts.captions:,} captions.", *self.notes]
        )


@dataclass
class Source:
    """A dataset to copy from."""

    table: SampleTable  # of the dataset as it was opened
    chosen: Selection  # the same, or a view of it in memory
    annotations: Mapping[str, Columns]  # by their names in the copy
    first_row: int = 0  # what is added to the numbers of its rows, and so to its keys


@dataclass
class Copy:
    """What the new dataset is to be."""

    sources: Sequence[Source]
    info: DatasetInfo  # but for its shards, files and counts
    files: Mapping[str, bytes]  # config.json and the tokenizer's
    fence: Fence
    names: Names
    tokenizer: Tokenizer | None = None  # another than the sources have
    settings: dict[str, Any] = field(default_factory=dict)  # what an append must have that it had not before


@contextmanager
def new_dataset(new: Store, job: str, progress: Progress) -> Iterator[DatasetLock]:
    """Hold a folder while a dataset is written into it. What a stopped attempt left there goes first."""
    with locked(new, job, progress) as lock:
        folders = {one.folder: SHARD_FOLDERS["tables"] for one in annotations_of(new)} | SHARD_FOLDERS
        for folder, pattern in (folders | {view.FOLDER: r"(keys|\d{6,})\.parquet"}).items():
            new.remove_matching(folder, pattern)
        for name in (PAIRS_FILE, NAMES_FILE, BARRED_FILE, LOOKS_FILE):
            new.remove_matching(*name.rpartition("/")[::2])
        yield lock
        new.remove(MARKS[job])


def write_copy(lock: DatasetLock, copy: Copy) -> DatasetInfo:
    new, size, shards = lock.store, copy.info.recipe.shard_size, list[ShardInfo]()
    new.require_room(sum(-(-len(source.chosen) // size) for source in copy.sources))
    counts, reasons, record = Counter[str](), Counter[str](), dict(copy.info.selection)
    with lock.progress.stage("Copying", "samples", sum(len(one.chosen) for one in copy.sources)) as stage:
        for source in copy.sources:
            old = source.table.reader.info
            found = _copy_samples(lock, source, copy, shards, stage)
            held = found.pop("rows", 0)
            found["unselected"] = old.counts.unselected + max(rows_held(old) - held, 0)
            found[ADDED_CAPTIONS] = found["captions"] + found["uncaptioned"] - held
            counts.update(found, rows=old.counts.rows, cpu_fallbacks=old.counts.cpu_fallbacks)
            reasons.update(old.counts.cpu_fallback_reasons)
    for source in copy.sources:
        inherit(source.table.reader, new, len(shards), copy.settings, source.first_row)
    copy.names.write(new)
    if added := counts.pop(ADDED_CAPTIONS):
        record[ADDED_CAPTIONS] = added
    changes = {
        "counts": Counts(**counts, cpu_fallback_reasons=reasons),  # type: ignore[arg-type]
        "selection": record | copy.fence.naming(copy.names).write(new, copy.sources[0].table.reader),
        "shards": shards,
        "view": None,
    }
    rejections = (
        rejection._replace(row=rejection.row + source.first_row)
        for source in copy.sources
        for rejection in source.table.reader.rejections()
    )
    return commit(lock, copy.info.model_copy(update=changes), copy.files, rejections)


def rows_held(info: DatasetInfo) -> int:
    """How many rows of the input the samples hold."""
    return info.counts.captions + info.counts.uncaptioned - info.selection.get(ADDED_CAPTIONS, 0)


def _copy_samples(
    lock: DatasetLock, source: Source, copy: Copy, shards: list[ShardInfo], stage: Stage
) -> Counter[str]:
    """Adds to `shards`, and gives the samples' counts."""
    new, manifest, counts = lock.store, source.table.manifest, Counter[str]()
    tokenizer = copy.tokenizer or source.table.reader.tokenizer
    # A column must not change its type, or vanish, because the samples that decided it were left out.
    types = manifest.types if manifest.are_at_hand() else {}
    carried = [_Carried(name, columns, source.chosen) for name, columns in source.annotations.items()]
    samples = stage.counting(_samples(source, copy.tokenizer))
    for _ in range(0, len(source.chosen), size := copy.info.recipe.shard_size):
        captions, ids, keys, extras = [], [], [], []
        with ShardWriter(new, len(shards)) as writer:
            for sample, row, about in islice(samples, size):
                writer.add(sample.packed, row)
                captions += about["captions"]
                ids.append(sample.tokens(tokenizer.context_length).copy())
                keys.append(row.key)
                extras.append((about["rows"][0] - source.first_row, about["extra"][0]))
                counts["rows"] += len(set(about["rows"]))
                counts["uncaptioned"] += not about["captions"]
            lock.check()
            shards.append(writer.finish())
        counts.update(_token_counts(tokenizer, np.concatenate(ids), captions))
        if types or any(extra != "{}" for _, extra in extras):
            Annotation(new, MANIFEST).write(shards[-1], ORIGIN, manifest.table(keys, extras, types))
        for one in carried:
            one.write(new, shards[-1], keys)
    for one in carried:
        if one.left_without:
            lock.progress.tell(
                f"{one.name} is unfinished in {source.chosen.store.root}, so {one.left_without:,} samples"
                " were copied without it: finish it in the copy, or finish it and copy again."
            )
    return counts


def _samples(
    source: Source, tokenizer: Tokenizer | None
) -> Iterator[tuple[Sample, SampleRow, dict[str, Any]]]:
    chosen, shift = source.chosen, source.first_row
    for shard in chosen.shards:
        for row, sample in zip(chosen.table(shard), chosen.samples(shard, range(shard.samples)), strict=True):
            about = sample.description()
            if tokenizer and about["captions"]:
                encoded = tokenizer.encode(about["captions"])
                sample, row = sample.changed(about, encoded.ids), row._replace(tokens=int(encoded.lengths[0]))
            elif tokenizer:
                sample = sample.changed(about, np.zeros((0, tokenizer.context_length), np.int32))
            if shift:
                first, _, clip = row.key.partition("_")
                row = row._replace(key=f"{int(first) + shift:09d}_{clip}", row=row.row + shift)
                about["rows"] = [number + shift for number in about["rows"]]
                sample = sample.changed(about, key=row.key)
            yield sample, row, about


def _token_counts(tokenizer: Tokenizer, ids: np.ndarray, captions: list[str]) -> dict[str, int]:
    """What `Encoded.counts` gave for these rows. Only a caption that fills its row is tokenized again."""
    vocabulary, width = tokenizer.vocabulary, ids.shape[1]
    padding = np.logical_and.accumulate(ids[:, ::-1] == vocabulary.pad, axis=1).sum(1)
    lengths = np.minimum(width - padding + (vocabulary.suffix[-1:] == [vocabulary.pad]), width)
    body = np.arange(width) < lengths[:, None] - len(vocabulary.suffix)
    unknown = (body & (ids == vocabulary.unk))[:, len(vocabulary.prefix) :]
    full = [captions[at] for at in np.flatnonzero(lengths == width)]
    return {
        "captions": len(ids),
        "tokens": int(lengths.sum()),
        "unknown_tokens": int(unknown.sum()),
        "cut_captions": int(tokenizer.encode(full).cut.sum()) if full else 0,
    }


class _Carried:
    """An annotation goes to each new shard whose samples all have it. An unfinished one stays so."""

    def __init__(self, name: str, columns: Columns, chosen: Selection) -> None:
        self.name, self.left_without = name, 0  # samples
        self._shards = ((shard.samples, columns(shard)) for shard in chosen.shards)
        self._left = 0  # samples of an old shard that are not yet copied
        self._found: tuple[Origin, pa.Table] | None = None  # its columns

    def write(self, new: Store, shard: ShardInfo, keys: list[str]) -> None:
        origins: list[Origin | None] = []
        parts: list[pa.Table] = []
        wanted = len(keys)
        while wanted:
            if not self._left:
                self._left, self._found = next(self._shards)
            count = min(wanted, self._left)
            origins.append(self._found and self._found[0])
            if self._found:
                parts.append(self._found[1].slice(len(self._found[1]) - self._left, count))
            wanted, self._left = wanted - count, self._left - count
        if not origins[0] or origins.count(origins[0]) < len(origins):
            self.left_without += len(keys)
            return
        table = pa.concat_tables(parts, promote_options="permissive").combine_chunks()
        Annotation(new, self.name).write(shard, origins[0], table.set_column(0, "key", [keys]))
