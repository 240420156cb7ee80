"""Finding near copies among embeddings without comparing every pair.

The index proposes a few neighbours from short codes, and each cosine is then taken from the vectors.
So a match is never false, and a large dataset's are only sometimes missed.
"""

import math
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from prep.errors import UsageError
from prep.progress import Stage

_EXACT_UP_TO = 30_000  # vectors, which take seconds to compare with each other
_BATCH = 1024
_PROBED_LISTS = 10
_PROPOSALS = 6
_CROWD = 9  # nearest vectors, the last of which says how alike different samples are around a query
_ROUNDING = 1e-5  # Without it, a vector might not have a cosine of 1 with itself.


class Vectors:
    """Unit vectors by number. They wait in a temporary file, which the system keeps in memory if it can."""

    def __init__(self, blocks: Iterable[np.ndarray]) -> None:
        with tempfile.TemporaryFile() as file:
            for block in blocks:
                file.write(block.astype(np.float16).tobytes())
                self.size = block.shape[1]
            file.flush()
            self._stored = np.asarray(np.memmap(file, np.float16, "r")).reshape(-1, self.size)

    def __getitem__(self, numbers: np.ndarray) -> np.ndarray:
        vectors = self._stored[numbers].astype(np.float32)
        vectors /= np.sqrt(np.einsum("...d,...d", vectors, vectors))[..., None].clip(1e-9)
        return vectors


class Neighbours:
    """An index, at first empty, for some of the `candidates` among `vectors`."""

    def __init__(self, vectors: Vectors, candidates: np.ndarray, cosine: float) -> None:
        try:
            import faiss
        except ImportError:
            raise UsageError("--similar needs faiss: pip install 'clip-prep[similar]'") from None

        self._vectors, self._cosine, self._numbers = (
            vectors,
            cosine - _ROUNDING,
            np.empty(len(candidates), int),
        )
        self._crowd: tuple[Neighbours, float] | None = None
        self.exact = len(candidates) <= _EXACT_UP_TO
        if self.exact:
            self._index: Any = faiss.IndexFlatIP(vectors.size)
            return
        lists = round(2 * math.sqrt(len(candidates)))
        # For 100,000 vectors, a graph index takes six times as long and finds fewer matches.
        self._index = faiss.index_factory(vectors.size, f"IVF{lists},RaBitQfs")
        self._index.cp.niter, self._index.cp.min_points_per_centroid, self._index.nprobe = 6, 1, _PROBED_LISTS
        self._index.train(vectors[candidates[:: max(len(candidates) // (32 * lists), 1)]])

    def stand_out(self, crowd: np.ndarray, margin: float) -> None:
        """From now on a match is also at most `margin` times as far as a query's ninth nearest in `crowd`.

        In a catalogue, different shirts are nearer to each other than a photo of a dog is to its own crop.
        """
        if len(crowd) > _CROWD:
            self._crowd = Neighbours(self._vectors, crowd, self._cosine), margin
            self._crowd[0].add(crowd)

    def add(self, numbers: np.ndarray) -> None:
        for batch in _batches(numbers):
            self._add(batch, self._vectors[batch])

    def find(self, queries: Vectors, numbers: np.ndarray, stage: Stage) -> tuple[np.ndarray, np.ndarray]:
        """For each of these queries, the number of a match in the index or -1, and their cosine."""
        found = [self._nearest(queries[batch])[:2] for batch in _batches(numbers, stage)]
        return np.concatenate([one[0] for one in found]), np.concatenate([one[1] for one in found])

    def keep(self, numbers: np.ndarray, stage: Stage) -> tuple[np.ndarray, np.ndarray]:
        """As `find`, but each in its turn joins the index when it has no match, and so is kept."""
        found = []
        for batch in _batches(numbers, stage):
            matches, cosines, least = self._nearest(vectors := self._vectors[batch])
            new = np.flatnonzero(matches < 0)
            among = np.tril(vectors[new] @ vectors[new].T, -1)
            for place in np.flatnonzero((among >= least[new, None]).any(axis=1)):
                best = among[place].argmax()
                if among[place, best] >= least[new[place]]:
                    matches[new[place]], cosines[new[place]] = batch[new[best]], among[place, best]
                    among[:, place] = 0
            self._add(batch[matches < 0], vectors[matches < 0])
            found.append((matches, cosines))
        return np.concatenate([one[0] for one in found]), np.concatenate([one[1] for one in found])

    def _add(self, numbers: np.ndarray, vectors: np.ndarray) -> None:
        self._numbers[self._index.ntotal :][: len(numbers)] = numbers
        if len(vectors):
            self._index.add(vectors)

    def _nearest(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each query's match or -1, their cosine, and the least that makes a match for it."""
        least = np.full(len(queries), self._cosine)
        if self._crowd and len(queries):
            crowd, margin = self._crowd
            least = least.clip(1 - margin * (1 - crowd._proposed(queries, _CROWD)[1].min(axis=1)) - _ROUNDING)
        if not self._index.ntotal or not len(queries):
            return np.full(len(queries), -1), np.zeros(len(queries), np.float32), least
        proposed, cosines = self._proposed(queries, 1 if self.exact else _PROPOSALS)
        best = np.arange(len(queries)), cosines.argmax(axis=1)
        return np.where(cosines[best] >= least, proposed[best], -1), cosines[best], least

    def _proposed(self, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        proposed = self._numbers[self._index.search(queries, count)[1].clip(0)]
        return proposed, np.einsum("nd,nkd->nk", queries, self._vectors[proposed])


def _batches(numbers: np.ndarray, stage: Stage | None = None) -> Iterator[np.ndarray]:
    """At least one, so that results can always be joined."""
    for first in range(0, max(len(numbers), 1), _BATCH):
        yield (batch := numbers[first : first + _BATCH])
        if stage:
            stage.done += len(batch)
