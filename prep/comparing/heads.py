"""One run: a linear head on each frozen encoder, trained as CLIP is, and what it finds in the test set."""

from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import cross_entropy, normalize

from prep.comparing.pairs import Pairs
from prep.loader.distinct import Distinct
from prep.loader.mixture import Mixture, WeightedLap
from prep.loader.order import Order

_WIDTH = 256
_DROPOUT = 0.2
_TEMPERATURE = 0.1
_LEARNING_RATE = 2e-3
_MASKS = 4096  # drawing a new one for each vector would take a third of a step
_QUERIES_AT_ONCE = 2048


class Training(NamedTuple):
    pairs: Pairs
    weights: np.ndarray  # 0 for the samples that are left out
    distinct: tuple[str, np.ndarray] | None  # an expression, and each sample's group


class Hits(NamedTuple):
    """Whether each query's first answer is right."""

    of_frames: np.ndarray  # for each test sample: the nearest text is one of its captions
    of_captions: np.ndarray  # for each test caption: the nearest sample has that text


class _Head:
    def __init__(self, vectors: np.ndarray, uses: np.ndarray, generator: torch.Generator) -> None:
        self.vectors, width = torch.from_numpy(vectors), vectors.shape[1]
        self._centre = torch.from_numpy((uses / uses.sum()).astype(np.float32)) @ self.vectors
        self._masks = (torch.rand(_MASKS, width, generator=generator) >= _DROPOUT).float()
        self._generator = generator
        self.matrix = ((2 * torch.rand(width, _WIDTH, generator=generator) - 1) / width**0.5).requires_grad_()

    def training(self, places: np.ndarray) -> torch.Tensor:
        masks = self._masks[torch.randint(_MASKS, (len(places),), generator=self._generator)]
        return normalize((self.vectors[torch.from_numpy(places)] - self._centre) * masks @ self.matrix)

    def testing(self, vectors: np.ndarray) -> torch.Tensor:
        return normalize((torch.from_numpy(vectors) - self._centre) @ self.matrix.detach())


def run(training: Training, test: Pairs, *, steps: int, batch_size: int, seed: int) -> Hits:
    pairs, generator, draw = training.pairs, torch.Generator().manual_seed(seed), np.random.default_rng(seed)
    counts = np.diff(pairs.starts)
    uses = np.bincount(pairs.captions, (training.weights / counts).repeat(counts), len(pairs.texts))
    frames, texts = _Head(pairs.frames, training.weights, generator), _Head(pairs.texts, uses, generator)
    optimizer = torch.optim.AdamW([frames.matrix, texts.matrix], _LEARNING_RATE, fused=True)
    right = torch.arange(batch_size)
    with torch.enable_grad():
        for samples in islice(_batches(training, batch_size, seed), steps):
            captions = pairs.captions[pairs.starts[samples] + draw.integers(counts[samples])]
            logits = frames.training(samples) @ texts.training(captions).T / _TEMPERATURE
            optimizer.zero_grad()
            (cross_entropy(logits, right) + cross_entropy(logits.T, right)).backward()
            optimizer.step()
    return hits(frames.testing(test.frames), texts.testing(test.texts), test)


def hits(frames: torch.Tensor, texts: torch.Tensor, test: Pairs) -> Hits:
    """Samples with the same caption are all right for it, which makes this hold for class labels too."""
    owners = np.arange(len(frames)).repeat(np.diff(test.starts))
    true = owners * len(texts) + test.captions
    nearest_text, nearest_sample = _nearest(frames, texts), _nearest(texts, frames)
    return Hits(
        np.isin(np.arange(len(frames)) * len(texts) + nearest_text, true),
        np.isin(nearest_sample[test.captions] * len(texts) + test.captions, true),
    )


def _nearest(queries: torch.Tensor, answers: torch.Tensor) -> np.ndarray:
    return torch.cat([(some @ answers.T).argmax(1) for some in queries.split(_QUERIES_AT_ONCE)]).numpy()


def _batches(training: Training, size: int, seed: int) -> Iterator[np.ndarray]:
    """Those that the loader would give, epoch after epoch."""
    mixture, rule = Mixture([WeightedLap(training.weights, 0)]), training.distinct
    distinct = Distinct(mixture, [rule[0]], [rule[1]]) if rule else None
    for epoch in count():
        yield from (
            draws.samples for draws, _ in Order(mixture, size, 0, 1, False, seed, epoch, distinct).batches()
        )
