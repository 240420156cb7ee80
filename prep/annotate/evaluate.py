"""Text-video retrieval and zero-shot classification of a dataset's samples by one model."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from prep.annotate.annotator import RunOptions
from prep.annotate.embed import stored_views
from prep.annotate.ranks import RetrievalRanks, rank_pairs
from prep.dataset.annotations import Origin, model_record
from prep.dataset.reader import DatasetReader
from prep.errors import UsageError
from prep.progress import Progress

if TYPE_CHECKING:
    from prep.annotate.encoders import FrameEncoder


def evaluate_dataset(
    reader: DatasetReader,
    model: str | os.PathLike[str],
    options: RunOptions,
    progress: Progress,
    *,
    classify: str | None = None,
    template: str | None = None,
) -> dict[str, dict[str, float]]:
    """The figures of `text_to_video` and `video_to_text`, and with `classify` of `classification`."""
    if template is not None and classify is None:
        raise UsageError("--template needs --classify, which names the column of labels")
    prompts = None if classify is None else _class_prompts(reader, classify, template, progress)
    from prep.annotate.encoders import load_encoder

    record = model_record(model)
    encoder = load_encoder(record["model"], options, with_text=True)
    # Views wait on the disk, because those of X-CLIP take 100 kB each.
    with tempfile.TemporaryFile() as file:
        views = _spilled(file, _views(reader, encoder, record, progress), len(reader))
        ranks = _rank(encoder, views, _captions(reader), progress)
        figures = {
            "text_to_video": _retrieval(ranks.of_clips),
            "video_to_text": _retrieval(ranks.of_captions),
        }
        if prompts is not None:
            labelled = [number for number, prompt in enumerate(prompts) if prompt is not None]
            if len(labelled) < len(views):
                for place, number in enumerate(labelled):
                    views[place] = views[number]
            classes = [prompt for prompt in prompts if prompt is not None]
            ranks = _rank(encoder, views[: len(classes)], ([prompt] for prompt in classes), progress)
            figures["classification"] = _classification(ranks.of_texts, classes)
    return figures


def _class_prompts(
    reader: DatasetReader, column: str, template: str | None, progress: Progress
) -> list[str | None]:
    """Each sample's label inside the template, or None where it has no label."""
    from prep.curate.table import SampleTable

    if template is None:
        template = "a photo of {}" if reader.recipe.frames == 1 else "a video of {}"
    if not (slot := next((one for one in ("{}", f"{{{column}}}", "{label}") if one in template), None)):
        raise UsageError(f"--template is {template!r}; it must have {{}} where the label goes")
    with closing(SampleTable(reader, progress)) as table:
        labels = table.arrow([column]).column(0)
    if labels.type.num_fields:
        raise UsageError(f"--classify needs one label for each sample, and {column!r} holds {labels.type}")
    texts = {
        one: template.replace(slot, str(one)) for one in labels.unique().to_pylist() if one not in (None, "")
    }
    if len(texts) < 2:
        raise UsageError(f"--classify needs two labels or more, and {column!r} has {len(texts)}")
    return list(map(texts.get, labels.to_pylist()))


def _views(
    reader: DatasetReader, encoder: "FrameEncoder", record: Origin, progress: Progress
) -> Iterator[np.ndarray]:
    stored = None if encoder.adapts_texts else stored_views(reader, record)
    with progress.stage("Embedding", "samples", len(reader)) as stage:
        for shard in reader.shards:
            for views in [stored(shard)] if stored else (views for _, views in encoder.views(reader, shard)):
                stage.done += len(views)
                yield views


def _spilled(file: IO[bytes], batches: Iterator[np.ndarray], count: int) -> np.ndarray:
    for batch in batches:
        file.write(batch.tobytes())
    file.flush()
    return np.memmap(file, np.float32, "r+", shape=(count, *batch.shape[1:]))


def _captions(reader: DatasetReader) -> Iterator[list[str]]:
    """The table has each sample's first caption, so only the samples that have more are read."""
    for shard in reader.shards:
        rows = reader.table(shard)
        samples = reader.samples(shard, [place for place, row in enumerate(rows) if row.captions > 1])
        for row in rows:
            yield next(samples).description()["captions"] if row.captions > 1 else [row.caption]


def _rank(
    encoder: "FrameEncoder", views: np.ndarray, captions: Iterator[Sequence[str]], progress: Progress
) -> RetrievalRanks:
    distinct: dict[str, int] = {}
    numbered = (
        (clip, distinct.setdefault(text, len(distinct))) for clip, own in enumerate(captions) for text in own
    )
    pairs, features = np.fromiter(numbered, (np.int64, 2)), []
    with progress.stage("Embedding", "texts", len(distinct)) as stage:
        for batch in encoder.texts(list(distinct)):
            features.append(batch)
            stage.done += len(batch)
    with progress.stage("Ranking", "samples", len(views)) as stage:
        return rank_pairs(encoder.cosines, views, np.concatenate(features), pairs, encoder.block, stage)


def _retrieval(ranks: np.ndarray) -> dict[str, float]:
    recalls = {f"recall@{k}": float(np.mean(ranks <= k)) for k in (1, 5, 10)}
    return recalls | {"median_rank": float(np.median(ranks)), "mean_rank": float(ranks.mean())}


def _classification(ranks: np.ndarray, classes: list[str]) -> dict[str, Any]:
    _, labels, sizes = np.unique(np.array(classes, object), return_inverse=True, return_counts=True)
    return {f"accuracy@{k}": float(np.mean(ranks <= k)) for k in (1, 5)} | {
        "mean_class_accuracy": float(np.mean(np.bincount(labels, ranks == 1) / sizes)),
        "classes": len(sizes),
        "samples": len(ranks),
    }
