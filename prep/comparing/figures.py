"""Recall from the hits of several runs, and how much of it may be chance."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from prep.comparing.heads import Hits
from prep.comparing.pairs import Pairs

_Z = 1.96


class Runs(NamedTuple):
    """The hits of one selection, with a row for each seed."""

    of_frames: np.ndarray
    of_captions: np.ndarray

    @classmethod
    def of(cls, hits: Sequence[Hits]) -> "Runs":
        return cls(*(np.array(direction, float) for direction in zip(*hits, strict=True)))

    @property
    def by_seed(self) -> np.ndarray:
        return (self.of_frames.mean(1) + self.of_captions.mean(1)) / 2


def recall(runs: Runs, test: Pairs) -> dict[str, Any]:
    mean, margin = float(runs.by_seed.mean()), _margin(runs, [runs], test)
    return {"recall@1": mean, "interval": [max(mean - margin, 0.0), min(mean + margin, 1.0)]}


def difference(runs: Runs, other: Runs, test: Pairs) -> dict[str, Any]:
    """Both answer the same queries, so this is much surer than their two intervals suggest."""
    gains = Runs(runs.of_frames - other.of_frames, runs.of_captions - other.of_captions)
    gain, margin = float(gains.by_seed.mean()), _margin(gains, [runs, other], test)
    verdict = "within noise" if abs(gain) <= margin else "better" if gain > 0 else "worse"
    return {"gain": gain, "interval": [gain - margin, gain + margin], "verdict": verdict}


def _margin(values: Runs, sources: list[Runs], test: Pairs) -> float:
    """Half of a 95% interval, for another draw of the test samples and for other seeds."""
    samples, captions = values.of_frames.mean(0), values.of_captions.mean(0)
    owners = np.arange(len(samples)).repeat(np.diff(test.starts))
    # The captions of one sample hit or miss together, and so do all the uses of one text.
    of_captions = max(_error(captions, owners), _error(captions, test.captions))
    of_test = (_error(samples, np.arange(len(samples))) + of_captions) / 2
    seeds = len(values.of_frames)
    of_seeds, freedom = sum(one.by_seed.var(ddof=1) for one in sources) / seeds, len(sources) * (seeds - 1)
    student = _Z + 2.37 / freedom + 2.82 / freedom**2 + 2.56 / freedom**3 + 3 / freedom**4  # to within 1%
    return float(np.hypot(_Z * of_test, student * of_seeds**0.5))


def _error(values: np.ndarray, groups: np.ndarray) -> float:
    """The standard error of the mean, when whole groups are drawn."""
    return float(np.linalg.norm(np.bincount(groups, values - values.mean())) / len(values))
