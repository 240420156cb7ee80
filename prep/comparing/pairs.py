"""The vectors of some samples' frames and captions: those that are stored, or else new ones."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from prep.annotate.embed import embedder
from prep.annotate.options import EmbedOptions, ModelOptions
from prep.annotate.run import annotate_dataset
from prep.columns.captions import OWN, own_captions
from prep.comparing.options import CompareOptions
from prep.dataset.caption_lists import caption_vectors
from prep.dataset.embeddings import embeddings, find_embeddings, find_text_embeddings
from prep.dataset.info import ShardInfo
from prep.dataset.reader import Selection
from prep.errors import UsageError
from prep.progress import Progress

if TYPE_CHECKING:
    from prep.annotate.encoders import Encoder


class Pairs(NamedTuple):
    frames: np.ndarray  # [samples, D]
    starts: np.ndarray  # [samples + 1]: where each sample's captions begin in `captions`
    captions: np.ndarray  # each one's place in `texts`
    texts: np.ndarray  # [different texts, D]


class Vectors:
    def __init__(self, options: CompareOptions, progress: Progress) -> None:
        self._options, self._progress = options, progress
        self._encoder = cache(self._load)

    def store(self, selections: Sequence[Selection]) -> None:
        """Embed what these lack, for good. A dataset takes the place of its views, if that is less work."""
        wholes = {one.whole.store.root: one.whole for one in selections}
        needed = Counter[str]()
        for one in selections:
            needed[one.whole.store.root] += len(one)
        options, progress = self._options, self._progress
        for one in [*(whole for root, whole in wholes.items() if needed[root] >= len(whole)), *selections]:
            if one.store.remote or not os.access(one.store.root, os.W_OK):
                continue
            for find, model, captions in (
                (find_embeddings, options.model, ()),
                (find_text_embeddings, options.text_model, (OWN,)),
            ):
                try:
                    find(one, model)
                except UsageError:
                    if captions and not one.info.counts.captions:  # only its views have any
                        continue
                    job = EmbedOptions(device=options.device, captions=captions)
                    annotate_dataset(one, embedder(one, model, job, progress), job, progress)

    def of(self, part: Selection) -> Pairs:
        places: dict[str, int] = {}
        counts, captions, texts = [0], [], list[np.ndarray]()
        for own, vectors in self._captions(part):
            counts += map(len, own)
            for text in (text for sample in own for text in sample):
                if text not in places:
                    places[text] = len(texts)
                    texts.append(vectors[text].copy())
                captions.append(places[text])
        return Pairs(self._frames(part), np.cumsum(counts), np.array(captions), np.stack(texts))

    def _frames(self, part: Selection) -> np.ndarray:
        with suppress(UsageError):
            find_embeddings(part, self._options.model)
            return np.concatenate(list(embeddings(part, self._options.model)[1]))
        encoder, found = self._encoder(self._options.model, part.whole, False), []
        with self._progress.stage("Embedding", "samples", len(part)) as stage:
            for views in (views for shard in part.shards for views in encoder.views(part, shard)):
                found.append(views[:, 0])
                stage.done += len(views)
        return np.concatenate(found)

    def _captions(self, part: Selection) -> Iterator[tuple[list[list[str]], dict[str, np.ndarray]]]:
        """For each shard its samples' captions, and a unit vector for each text."""
        stored = None
        with suppress(UsageError):
            stored = find_text_embeddings(part, self._options.text_model)
        for shard in part.shards:
            vectors: dict[str, np.ndarray] = {}
            if stored:
                _, texts, found = caption_vectors(stored[0].columns(shard, stored[1]))
                vectors = dict(zip(texts.to_pylist(), found, strict=True))
            own = _texts(part, shard)
            if new := list({text: None for sample in own for text in sample if text not in vectors}):
                from prep.annotate.encoders.encoder import unit

                features = self._encoder(self._options.text_model, part.whole, True).texts(new)
                vectors.update(zip(new, unit(features), strict=True))
            yield own, vectors

    def _load(self, model: str, reader: Selection, reads: bool) -> "Encoder":
        from prep.annotate.encoders import load_encoder

        options = ModelOptions(device=self._options.device)
        with self._progress.stage("Loading the model"):
            encoder = load_encoder(model, reader, options, self._progress, frames=not reads, texts=reads)
            encoder.hasten(
                reader, frames=not reads, captions=partial(own_captions, reader) if reads else None
            )
        return encoder


def _texts(part: Selection, shard: ShardInfo) -> list[list[str]]:
    return [[caption.text for caption in sample] for sample in own_captions(part, shard)]
