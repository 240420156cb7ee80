"""Unit vectors that are spread as a model's embeddings of web videos are."""

from collections.abc import Iterator

import numpy as np

SIZE = 512


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def clustered(count: int, block: int = 10_000) -> Iterator[np.ndarray]:
    """Blocks of vectors in one narrow cone, around topics of very unequal size, with a falling spectrum.

    Unrelated vectors have a cosine near 0.5 and those of one topic 0.7 to 0.9. A fifth are versions of a clip
    that may come up anywhere else, some of them hundreds of times, at cosines from 0.85 to 1.
    """
    random = np.random.default_rng(0)
    spectrum = (np.arange(1, SIZE + 1) ** -0.35).astype(np.float32)
    turn = np.linalg.qr(random.standard_normal((SIZE, SIZE)))[0].astype(np.float32)

    def directions(many: int) -> np.ndarray:
        return unit(random.standard_normal((many, SIZE), np.float32) * spectrum)

    def popular(among: int, many: int) -> np.ndarray:
        return (among * random.random(many) ** 2).astype(int)

    fields = directions(1) + 0.45 * directions(50)
    topics = fields[popular(50, count // 200)] + 0.6 * directions(count // 200)
    spreads = random.uniform(0.4, 0.8, (len(topics), 1)).astype(np.float32)

    def clips(many: int) -> np.ndarray:
        topic = popular(len(topics), many)
        return unit(topics[topic] + spreads[topic] * directions(many))

    copied = np.concatenate([clips(1000).astype(np.float16) for _ in range(count // 20_000)])
    for _ in range(count // block):
        vectors, copies = clips(block), np.flatnonzero(random.random(block) < 0.2)
        change = random.uniform(0, 0.42, (len(copies), 1)).astype(np.float32) * directions(len(copies))
        vectors[copies] = copied[popular(len(copied), len(copies))] + change
        yield unit(vectors @ turn)
