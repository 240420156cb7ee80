"""Writing a new dataset from some samples of another, by copying their bytes."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np

from prep.curate.choose import Selection, choose
from prep.curate.samples import description, read_places
from prep.curate.scores import ScoreRow, score_file, write_scores
from prep.curate.table import SampleTable
from prep.dataset.commit import publish_dataset
from prep.dataset.info import INFO_FILE, Counts, DatasetInfo, ShardInfo
from prep.dataset.reader import DatasetReader
from prep.dataset.store import Store
from prep.dataset.table import SampleRow, decode_table
from prep.dataset.writer import ShardWriter
from prep.errors import PrepError, UsageError
from prep.progress import Progress
from prep.text.pretrained import load_pretrained

_UNFINISHED = "unfinished-selection"


class _Copy(NamedTuple):
    packed: bytes
    row: SampleRow
    captions: list[str]
    score: float


def select_dataset(
    reader: DatasetReader, new: Store, selection: Selection, progress: Progress
) -> tuple[DatasetInfo, dict[str, int]]:
    """The new dataset, and how many samples each step dropped."""
    old, found = reader.info, new.sizes()
    if found and (INFO_FILE in found or not any(name.startswith(_UNFINISHED) for name in found)):
        raise UsageError(f"{new.root} is not empty: choose a new folder")
    with closing(SampleTable(reader)) as table:
        (numbers, dropped), model = choose(table, selection), table.model
    if not len(numbers):
        steps = ", ".join(f"{step} dropped {count:,}" for step, count in dropped.items())
        raise PrepError(f"no sample of {reader.store.root} is left ({steps}), so nothing was written")
    new.write(_UNFINISHED, b"")
    for folder in ("shards", "indexes", "tables", "scores"):
        new.remove(folder)

    _, tokenizer = load_pretrained(old.recipe.replace(tokenizer=reader.store.root))
    counts: Counter[str] = Counter()
    shards: list[ShardInfo] = []
    with progress.stage("Copying", "samples", len(numbers)) as stage:
        copies = stage.counting(_copies(reader, numbers, scored=model is not None))
        for number in range(-(-len(numbers) // old.recipe.shard_size)):
            captions, scores = [], []
            with ShardWriter(new, number) as writer:
                for copy in islice(copies, old.recipe.shard_size):
                    writer.add(copy.packed, copy.row)
                    captions += copy.captions
                    scores.append((copy.row.key, copy.score))
                shards.append(writer.finish())
            if model:
                write_scores(new, shards[-1], model, scores)
            counts.update(tokenizer.encode(captions).counts())

    unselected = old.counts.unselected + old.counts.captions - counts["captions"]
    changes = {
        "shards": shards,
        "counts": Counts.model_validate({**counts, "rows": old.counts.rows, "unselected": unselected}),
        "selection": {"from": reader.store.root} | selection.given(),
    }
    info = publish_dataset(
        new, old.model_copy(update=changes), reader.pretrained_files(), reader.rejections()
    )
    new.remove(_UNFINISHED)
    return info, dropped


def _copies(reader: DatasetReader, numbers: np.ndarray, *, scored: bool) -> Iterator[_Copy]:
    shards = reader.info.shards
    starts = list(accumulate((shard.samples for shard in shards), initial=0))
    for shard, start, kept in zip(
        shards, starts, np.split(numbers, numbers.searchsorted(starts[1:])), strict=False
    ):
        if places := (kept - start).tolist():
            rows = reader.table(shard)
            scores = decode_table(reader.store.read(score_file(shard)), ScoreRow) if scored else None
            for place, (packed, sample) in zip(places, read_places(reader, shard, places), strict=True):
                score = scores[place].score if scores else 0.0
                yield _Copy(packed, rows[place], description(sample)["captions"], score)
