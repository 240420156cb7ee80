"""A dataset's samples by number, and their members as arrays."""

import io
import math
import os
from bisect import bisect_right
from functools import cached_property, lru_cache
from hashlib import sha256
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from prep.dataset.reader import DatasetReader
from prep.dataset.tar import split_sample
from prep.errors import DatasetError


class Stored(NamedTuple):
    """A sample as its shard holds it, checked against its checksum."""

    shard: str  # path or URL
    key: str
    members: dict[str, memoryview]

    def member(self, suffix: str) -> memoryview:
        if suffix not in self.members:
            raise self.damaged(f"has no {suffix}")
        return self.members[suffix]

    def array(self, suffix: str, dtype: type[np.generic], row_shape: tuple[int, ...]) -> np.ndarray:
        """A `.npy` member of one or more rows, without copying it."""
        data = self.member(suffix)
        try:
            start = 10 + int.from_bytes(data[8:10], "little")
            shape, fortran, found = _npy_header(bytes(data[:start]))
            if (found, shape[1:], fortran) != (dtype, row_shape, False) or math.prod(shape) == 0:
                raise ValueError(f"it is {found} {list(shape)}, which the recipe does not make")
            return np.frombuffer(data[start:], found).reshape(shape)
        except ValueError as error:
            raise self.damaged(f"has a bad {suffix}: {error}") from None

    def damaged(self, cause: str) -> DatasetError:
        return DatasetError(f"{self.shard} is damaged: sample {self.key} {cause}")


@lru_cache(256)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Parsing one takes longer than the rest of a sample's Python, and a dataset has only a few."""
    file = io.BytesIO(header)
    np.lib.format.read_magic(file)
    return np.lib.format.read_array_header_1_0(file)


class Samples:
    """Samples numbered from 0 through all shards. Thread-safe; a shard's index is read on first use."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.reader = DatasetReader(location)
        self.recipe, self.shards = self.reader.info.recipe, self.reader.info.shards
        self.starts = [0, *accumulate(shard.samples for shard in self.shards)]
        self._indexes: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return self.starts[-1]

    @cached_property
    def fingerprint(self) -> str:
        return sha256("".join(shard.sha256 for shard in self.shards).encode()).hexdigest()[:16]

    def read(self, number: int) -> Stored:
        which = bisect_right(self.starts, number) - 1
        if which not in self._indexes:
            self._indexes[which] = self.reader.index(self.shards[which])
        entry = self._indexes[which][number - self.starts[which]]
        return self.unpack(which, entry, self.reader.read_sample(self.shards[which], entry))

    def unpack(self, which: int, entry: np.void, data: bytes) -> Stored:
        url = self.reader.store.url(self.shards[which].tar_file)
        return Stored(url, entry["key"].decode(), split_sample(data))
