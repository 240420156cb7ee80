"""One run: a linear head on each frozen encoder, trained as CLIP is, and what it finds in the test set.

The gradient is written out, since torch's optimizer alone takes longer to import than a run does to train.
"""

from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from prep.comparing.pairs import Pairs
from prep.loader.distinct import Distinct
from prep.loader.mixture import Mixture, WeightedLap
from prep.loader.order import Order

_WIDTH = 128
_DROPOUT = 0.2
_TEMPERATURE = 0.1
_LEARNING_RATE = 2e-3
_BETAS = 0.9, 0.999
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
    def __init__(self, vectors: np.ndarray, uses: np.ndarray, draw: np.random.Generator) -> None:
        self._vectors, self._draw, width = vectors, draw, vectors.shape[1]
        self._centre = (uses / uses.sum()).astype(np.float32) @ vectors
        self._masks = draw.random((_MASKS, width), np.float32) >= _DROPOUT
        self._matrix = (2 * draw.random((width, _WIDTH), np.float32) - 1) / width**0.5
        self._mean, self._square = np.zeros((2, width, _WIDTH), np.float32)

    def outputs(self, places: np.ndarray) -> np.ndarray:
        self._inputs = self._vectors[places] - self._centre
        self._inputs *= self._masks[self._draw.integers(_MASKS, size=len(places))]
        self._units, self._norms = _unit(self._inputs @ self._matrix)
        return self._units

    def learn(self, of_outputs: np.ndarray, step: int) -> None:
        """One step of Adam, from the gradient of the last outputs. Steps count from 1."""
        along = np.einsum("ij,ij->i", of_outputs, self._units)[:, None]
        gradient = self._inputs.T @ ((of_outputs - along * self._units) / self._norms)
        self._mean += (1 - _BETAS[0]) * (gradient - self._mean)
        self._square += (1 - _BETAS[1]) * (gradient * gradient - self._square)
        rate = _LEARNING_RATE * (1 - _BETAS[1] ** step) ** 0.5 / (1 - _BETAS[0] ** step)
        self._matrix -= rate * self._mean / (np.sqrt(self._square) + 1e-10)

    def testing(self, vectors: np.ndarray) -> np.ndarray:
        return _unit((vectors - self._centre) @ self._matrix)[0]


def run(training: Training, test: Pairs, *, steps: int, batch_size: int, seed: int) -> Hits:
    pairs, draw, counts = training.pairs, np.random.default_rng(seed), np.diff(training.pairs.starts)
    uses = np.bincount(pairs.captions, (training.weights / counts).repeat(counts), len(pairs.texts))
    frames, texts = _Head(pairs.frames, training.weights, draw), _Head(pairs.texts, uses, draw)
    for step, samples in enumerate(islice(_batches(training, batch_size, seed), steps), 1):
        captions = pairs.captions[pairs.starts[samples] + draw.integers(counts[samples])]
        of_frames, of_texts = gradients(frames.outputs(samples), texts.outputs(captions))
        frames.learn(of_frames, step)
        texts.learn(of_texts, step)
    return hits(frames.testing(test.frames), texts.testing(test.texts), test)


def gradients(frames: np.ndarray, texts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the cross-entropies in both directions, for unit vectors whose rows belong together."""
    odds = np.exp(frames / _TEMPERATURE @ texts.T)
    errors = odds * (1 / odds.sum(1, keepdims=True) + 1 / odds.sum(0))
    errors[np.diag_indices(len(errors))] -= 2
    scale = 1 / (_TEMPERATURE * len(errors))
    return errors @ texts * scale, errors.T @ frames * scale


def _unit(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None] + 1e-12
    return vectors / norms, norms


def hits(frames: np.ndarray, texts: np.ndarray, test: Pairs) -> Hits:
    """Samples with the same caption are all right for it, which makes this hold for class labels too."""
    owners = np.arange(len(frames)).repeat(np.diff(test.starts))
    true = owners * len(texts) + test.captions
    nearest_text, nearest_sample = _nearest(frames, texts), _nearest(texts, frames)
    return Hits(
        np.isin(np.arange(len(frames)) * len(texts) + nearest_text, true),
        np.isin(nearest_sample[test.captions] * len(texts) + test.captions, true),
    )


def _nearest(queries: np.ndarray, answers: np.ndarray) -> np.ndarray:
    firsts = range(0, len(queries), _QUERIES_AT_ONCE)
    return np.concatenate([(queries[at : at + _QUERIES_AT_ONCE] @ answers.T).argmax(1) for at in firsts])


def _batches(training: Training, size: int, seed: int) -> Iterator[np.ndarray]:
    """Those that the loader would give, epoch after epoch."""
    mixture, rule = Mixture([WeightedLap(training.weights, 0)]), training.distinct
    distinct = Distinct(mixture, [rule[0]], [rule[1]]) if rule else None
    for epoch in count():
        yield from (
            draws.samples for draws, _ in Order(mixture, size, 0, 1, False, seed, epoch, distinct).batches()
        )
