"""Retrieval and zero-shot classification of a selection's samples by one model."""

import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prep.annotate.annotator import Model, is_name, record_of, shard_keys
from prep.annotate.embed import Views, stored_views
from prep.annotate.options import EvalOptions
from prep.annotate.ranks import RetrievalRanks, interval, rank_pairs
from prep.columns.captions import own_captions
from prep.columns.table import SampleTable, narrowed
from prep.dataset.reader import Selection
from prep.errors import UsageError
from prep.media.store import Store
from prep.progress import Progress

if TYPE_CHECKING:
    from prep.annotate.encoders import Encoder

Figures = dict[str, dict[str, float]]

_NO_NAME = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?|n\d{8}|true|false", re.IGNORECASE)  # n01440764 is WordNet's
_MARK = {b"prep": b"ranks"}
_TEXTS_AT_ONCE = 1024


class _Queries(NamedTuple):
    """The captions or labels of the samples that have any."""

    texts: list[str]  # each once
    samples: np.ndarray  # their numbers
    pairs: np.ndarray  # for each caption or label, its places in `samples` and in `texts`

    @classmethod
    def of(cls, own: Iterable[Sequence[str]]) -> "_Queries":
        places: dict[str, int] = {}
        found = ((at, places.setdefault(text, len(places))) for at, texts in enumerate(own) for text in texts)
        pairs = np.fromiter(found, (np.int64, 2))
        samples, pairs[:, 0] = np.unique(pairs[:, 0], return_inverse=True)
        return cls(list(places), samples, pairs)


class _Task(NamedTuple):
    """A row for each query."""

    samples: np.ndarray  # its sample's number
    ranks: np.ndarray
    texts: pa.Array


def evaluate_dataset(reader: Selection, model: Model, options: EvalOptions, progress: Progress) -> Figures:
    """The figures of `text_to_video` and `video_to_text`, and with `classify` of `classification`."""
    if options.ranks:
        _require_own(options.ranks)
    reader = narrowed(reader, options.where, progress=progress)
    labels, templates = _classes(reader, options, progress) if options.classify else (_Queries.of([]), [])
    captions = _Queries.of(
        [one.text for one in own] for shard in reader.shards for own in own_captions(reader, shard)
    )
    if not captions.texts and not labels.texts:
        raise UsageError(f"{reader.store.root} has no captions: for its labels, pass --classify")
    if captions.texts and (without := len(reader) - len(captions.samples)):
        progress.tell(f"Samples without a caption, which retrieval leaves out: {without:,}.")
    with progress.stage("Loading the model"):
        from prep.annotate.encoders import load_encoder

        # It is not hastened: a figure is compared with those that others publish.
        encoder = load_encoder(model, reader, options, progress)
    of_captions = _features(encoder, captions.texts, [["", ""]], progress)
    of_labels = _features(encoder, labels.texts, templates, progress)

    tasks: dict[str, _Task] = {}
    # Views wait on the disk, because those of X-CLIP take 100 kB each.
    with tempfile.TemporaryFile() as file:
        views = _spilled(file, reader, _views(reader, model, encoder, options, progress), progress)
        if captions.texts:
            found, texts = _rank(encoder, views, captions, of_captions, progress), _texts(captions)
            tasks["text_to_video"] = _Task(captions.samples[captions.pairs[:, 0]], found.of_clips, texts)
            tasks["video_to_text"] = _Task(captions.samples, found.of_captions, texts.take(found.best))
        if labels.texts:
            found = _rank(encoder, views, labels, of_labels, progress)
            tasks["classification"] = _Task(labels.samples, found.of_texts, _texts(labels))
    if options.ranks:
        _write_ranks(options.ranks, reader, tasks)
    return {
        name: _classification(task, labels) if name == "classification" else _retrieval(task)
        for name, task in tasks.items()
    }


def _classes(reader: Selection, options: EvalOptions, progress: Progress) -> tuple[_Queries, list[list[str]]]:
    """The labels, and each template's text around the places of a label."""
    column, slots = str(options.classify), ("{}", f"{{{options.classify}}}", "{label}")
    templates = []
    for template in options.template or ["a photo of {}" if reader.recipe.frames == 1 else "a video of {}"]:
        if not (slot := next((one for one in slots if one in template), None)):
            raise UsageError(f"--template is {template!r}; it must have {{}} where the label goes")
        templates.append(template.split(slot))
    with closing(SampleTable(reader, progress)) as table:
        labels, named = _labels(table, column), column.endswith("_name")
        if _are_codes(labels) and f"{column}_name".lower() in (one.name.lower() for one in table.columns()):
            labels, named = _labels(table, f"{column}_name"), True
    if len(labels.texts) < 2:
        raise UsageError(f"--classify needs two labels or more, and {column!r} has {len(labels.texts)}")
    # The names of digits are digits, and mean something in a template such as "the number {}".
    if _are_codes(labels) and not (named and options.template):
        remedy = f"add their names as the column {column}_name, with `prep annotate`"
        raise UsageError(
            f"--classify {column} has labels such as {labels.texts[0]}, which tell a model nothing:"
            f" {'give a --template that says what they are' if named else remedy}"
        )
    return labels, templates


def _labels(table: SampleTable, column: str) -> _Queries:
    cells = table.arrow([column]).column(0)
    if cells.type.num_fields:
        raise UsageError(f"--classify needs one label for each sample, and {column!r} holds {cells.type}")
    return _Queries.of([] if cell in (None, "") else [str(cell)] for cell in cells.to_pylist())


def _are_codes(labels: _Queries) -> bool:
    return 2 * sum(bool(_NO_NAME.fullmatch(text.strip())) for text in labels.texts) > len(labels.texts)


def _features(
    encoder: "Encoder", texts: list[str], templates: list[list[str]], progress: Progress
) -> np.ndarray:
    """The direction of a text is the mean of its templates'. Its norm, which X-CLIP heeds, is too."""
    from prep.annotate.encoders.encoder import unit

    parts, size = [], max(1, _TEXTS_AT_ONCE // max(1, len(templates)))
    with progress.stage("Embedding", "texts", len(texts)) as stage:
        for some in (texts[first : first + size] for first in range(0, len(texts), size)):
            found = encoder.texts([text.join(around) for text in some for around in templates])
            found = found.reshape(len(some), len(templates), -1)
            norms = np.linalg.norm(found, axis=2).mean(1, keepdims=True)
            parts.append(found[:, 0] if len(templates) == 1 else unit(unit(found).mean(1)) * norms)
            stage.done += len(some)
    return np.concatenate(parts) if parts else np.empty((0, 0))


def _views(
    reader: Selection, model: Model, encoder: "Encoder", options: EvalOptions, progress: Progress
) -> Views:
    reusable = is_name(model) and not encoder.adapts_texts
    if not (reusable and (stored := stored_views(reader, record_of(model), options.precision))):
        return partial(encoder.views, reader)
    if stored[1] != encoder.precision and options.precision == "auto":
        progress.tell(
            f"These figures use the stored embeddings, of {stored[1]}. --precision float32 is exact."
        )
    return stored[0]


def _spilled(file: IO[bytes], reader: Selection, views: Views, progress: Progress) -> np.ndarray:
    with progress.stage("Embedding", "samples", len(reader)) as stage:
        for batch in (batch for shard in reader.shards for batch in views(shard)):
            file.write(batch.tobytes())
            stage.done += len(batch)
    file.flush()
    return np.memmap(file, np.float32, "r", shape=(len(reader), *batch.shape[1:]))


def _rank(
    encoder: "Encoder", views: np.ndarray, queries: _Queries, features: np.ndarray, progress: Progress
) -> RetrievalRanks:
    def cosines(numbers: np.ndarray, texts: np.ndarray) -> np.ndarray:
        return encoder.cosines(views[numbers], texts)

    with progress.stage("Ranking", "samples", len(queries.samples)) as stage:
        return rank_pairs(cosines, queries.samples, features, queries.pairs, encoder.block, stage)


def _texts(queries: _Queries) -> pa.Array:
    return pa.DictionaryArray.from_arrays(
        queries.pairs[:, 1].copy(), pa.array(queries.texts, pa.large_string())
    )


def _shares(name: str, task: _Task, ranks: Sequence[int]) -> dict[str, float]:
    figures = {}
    for rank in ranks:
        hits, key = task.ranks <= rank, f"{name}@{rank}"
        figures[key] = float(hits.mean())
        figures[f"{key}_low"], figures[f"{key}_high"] = interval(hits, task.samples)
    return figures


def _retrieval(task: _Task) -> dict[str, float]:
    middle = {"median_rank": float(np.median(task.ranks)), "mean_rank": float(task.ranks.mean())}
    return _shares("recall", task, (1, 5, 10)) | middle


def _classification(task: _Task, labels: _Queries) -> dict[str, float]:
    classes = labels.pairs[:, 1]
    return _shares("accuracy", task, (1, 5)) | {
        "mean_class_accuracy": float(np.mean(np.bincount(classes, task.ranks == 1) / np.bincount(classes))),
        "classes": len(labels.texts),
        "samples": len(task.ranks),
    }


def _require_own(file: str) -> None:
    """Only an earlier table of ranks is overwritten."""
    store, name = Store(os.path.dirname(file) or "."), os.path.basename(file)
    if store.exists(name):
        with suppress(pa.ArrowException, OSError), store.open(name) as old:
            if (pq.read_schema(old).metadata or {}).items() >= _MARK.items():
                return
        raise UsageError(f"--ranks {file} is there already, and is no table of ranks: choose another name")


def _write_ranks(file: str, reader: Selection, tasks: dict[str, _Task]) -> None:
    keys = pa.chunked_array(shard_keys(reader, shard) for shard in reader.shards)
    tables = (
        pa.table(
            {
                "task": pa.repeat(name, len(task.ranks)),
                "key": keys.take(task.samples),
                "text": task.texts.dictionary_decode(),
                "rank": task.ranks,
            }
        )
        for name, task in tasks.items()
    )
    with Store(os.path.dirname(file) or ".").create(os.path.basename(file)) as out:
        pq.write_table(pa.concat_tables(tables).replace_schema_metadata(_MARK), out, compression="zstd")
