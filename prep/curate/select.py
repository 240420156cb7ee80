"""Writing a new dataset from some samples of another, by copying their bytes."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import islice

import numpy as np
import pyarrow as pa

from prep.curate.choose import Selection, choose
from prep.curate.sides import media_roots
from prep.curate.table import SampleTable
from prep.dataset.annotations import SCORE, Annotation
from prep.dataset.commit import commit
from prep.dataset.info import MARKS, SHARD_FOLDERS, DatasetInfo, ShardInfo
from prep.dataset.lock import locked, require_own_folder
from prep.dataset.reader import DatasetReader
from prep.dataset.sample import Sample
from prep.dataset.table import SampleRow
from prep.dataset.writer import ShardWriter
from prep.errors import PrepError
from prep.media.store import Store
from prep.progress import Progress
from prep.text.pretrained import load_pretrained


def select_dataset(
    reader: DatasetReader, new: Store, selection: Selection, progress: Progress
) -> tuple[DatasetInfo, dict[str, int]]:
    """The new dataset, and how many samples each step dropped."""
    require_own_folder(new, "select")
    old, files = reader.info, reader.pretrained_files()
    with closing(SampleTable(reader)) as table:
        numbers, dropped = choose(reader, table, selection)
    model = (Annotation(reader.store, SCORE).origin(reader.shards) or {}).get("model")
    if not len(numbers):
        steps = ", ".join(f"{step} dropped {count:,}" for step, count in dropped.items())
        raise PrepError(f"no sample of {reader.store.root} is left ({steps}), so nothing was written")

    _, tokenizer = load_pretrained(old.recipe.replace(tokenizer=reader.store.root))
    counts: Counter[str] = Counter()
    shards: list[ShardInfo] = []
    scores = Annotation(new, SCORE)
    with locked(new, "select", progress) as lock, progress.stage("Copying", "samples", len(numbers)) as stage:
        # A selection that was stopped may have kept other samples, so its files go.
        for folder, pattern in (SHARD_FOLDERS | {scores.folder: SHARD_FOLDERS["tables"]}).items():
            new.remove_matching(folder, pattern)
        copies = stage.counting(_copies(reader, numbers, scored=model is not None))
        for number in range(-(-len(numbers) // old.recipe.shard_size)):
            captions, scored = [], []
            with ShardWriter(new, number) as writer:
                for sample, row, score in islice(copies, old.recipe.shard_size):
                    writer.add(sample.packed, row)
                    captions += sample.description()["captions"]
                    scored.append({"key": row.key, SCORE: score})
                lock.check()
                shards.append(writer.finish())
            if model:
                scores.write(shards[-1], {"model": model}, pa.Table.from_pylist(scored))
            counts.update(tokenizer.encode(captions).counts())

        unselected = old.counts.unselected + old.counts.captions - counts["captions"]
        changes = {
            "shards": shards,
            "counts": old.counts.model_copy(update={**counts, "unselected": unselected}),
            "selection": {"from": reader.store.root}
            | selection.given()
            | {"media_roots": media_roots(reader)},
        }
        info = commit(lock, old.model_copy(update=changes), files, reader.rejections())
        new.remove(MARKS["select"])
    return info, dropped


def _copies(
    reader: DatasetReader, numbers: np.ndarray, *, scored: bool
) -> Iterator[tuple[Sample, SampleRow, float | None]]:
    by_shard = np.split(numbers, numbers.searchsorted(reader.starts[1:]))
    for shard, start, kept in zip(reader.shards, reader.starts, by_shard, strict=False):
        if places := (kept - start).tolist():
            rows, found = reader.table(shard), scored and Annotation(reader.store, SCORE).read(shard)
            scores = found[1][SCORE].to_pylist() if found else [None] * shard.samples
            for place, sample in zip(places, reader.samples(shard, places), strict=True):
                yield sample, rows[place], scores[place]
