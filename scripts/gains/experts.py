"""Caption scores against the three ratings that people gave each pair of Flickr8k's expert set.

On the 668 pairs of 120 random photos, negCLIPLoss at a temperature of 0.01 agrees less than the plain score
does (a tau-c of 53.1 against 56.3), so `prep` does not offer it.
"""

import random
from pathlib import Path

import numpy as np
from scipy.special import logsumexp
from scipy.stats import kendalltau

from gains.flickr import SCORER, built, captions_of
from prep.dataset.caption_lists import caption_vectors
from prep.dataset.embeddings import find_text_embeddings
from prep.dataset.reader import Selection

_PHOTOS = 120  # of the 1,000
_TEMPERATURE = 0.01


def run(work: Path, photos: Path, texts: Path) -> None:
    captions, pairs, ratings = captions_of(texts), [], []
    lines = (texts / "ExpertAnnotations.txt").read_text().splitlines()
    chosen = random.Random(0).sample(sorted({line.split()[0] for line in lines}), _PHOTOS)
    for line in lines:
        photo, caption, *given = line.split()
        origin, number = caption.split("#")
        if photo in chosen and origin != photo:  # as for CLIPScore's figure, without a photo's own captions
            pairs.append((photo, captions[origin][int(number)].strip()))
            ratings.append(list(map(int, given)))
    dataset = built(work / "experts", [{"image": photos / photo, "caption": text} for photo, text in pairs])
    dataset.embed(SCORER, progress=True)
    dataset.score(SCORER, progress=True)

    reader, vectors = Selection(dataset), {}
    annotation, origin = find_text_embeddings(reader)
    for shard in reader.shards:
        _, own, found = caption_vectors(annotation.columns(shard, origin))
        vectors.update(zip(own.to_pylist(), found, strict=True))
    rows = {Path(source).name: row for row, source in enumerate(dataset.table["source"].to_pylist())}
    columns = {text: column for column, text in enumerate(vectors)}
    cosines = dataset.embeddings() @ np.stack(list(vectors.values())).T
    # negCLIPLoss takes off how well the photo fits any caption, and the caption any photo.
    usual = sum(logsumexp(cosines / _TEMPERATURE, axis, keepdims=True) for axis in (0, 1)) * _TEMPERATURE / 2
    at = [rows[photo] for photo, _ in pairs], [columns[text] for _, text in pairs]
    for name, scores in (("score", cosines), ("negCLIPLoss", cosines - usual)):
        tau = kendalltau(scores[at].repeat(3), np.ravel(ratings), variant="c").statistic
        print(f"{name}: Kendall's tau-c is {100 * tau:.1f} on {len(pairs):,} pairs")
