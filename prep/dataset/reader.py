"""Reading a built dataset, with every byte checked against its checksum."""

import hashlib
import io
import json
import os
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from itertools import accumulate
from threading import Lock
from typing import Any

import numpy as np
from pydantic import ValidationError

from prep.dataset.info import FORMAT_VERSIONS, INFO_FILE, MARKS, REJECTED_FILE, DatasetInfo, ShardInfo
from prep.dataset.payloads import Payload, payload_for
from prep.dataset.sample import Sample, checked_sample, split_shard
from prep.dataset.table import SampleRow, decode_table
from prep.errors import DatasetError, Reason, UsageError
from prep.manifest.rows import Rejection
from prep.media.cache import DEFAULT_GB, DiskCache
from prep.media.store import Store

_CHUNK = 8 << 20
# Each process has its own, since a fork may come while one is held.
_INDEX_LOCKS: defaultdict[tuple[int, int], Lock] = defaultdict(Lock)
MISMATCH = "it does not match its checksum"


def read_checked(store: Store, name: str, sha256: str) -> bytes:
    data = store.read(name)
    if hashlib.sha256(data).hexdigest() != sha256:
        raise DatasetError(f"{store.url(name)} is damaged: {MISMATCH}")
    return data


class DatasetReader:
    """Samples are numbered from 0 through all shards. It keeps no file open, so it pickles and forks.

    Args:
        location: the folder or URL of a built dataset.
        cache: a local folder in which to keep the samples and indexes that are read from a URL. Ranks,
            processes and datasets may share it. It is not used for a local dataset.
        cache_gb: the most that the cache may hold. Shards that do not fit are read from the URL each time.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        *,
        cache: str | os.PathLike[str] | None = None,
        cache_gb: float = DEFAULT_GB,
    ) -> None:
        self.store = Store(location)
        self.info = self._read_info()
        self.recipe, self.shards = self.info.recipe, self.info.shards
        self.starts = [0, *accumulate(shard.samples for shard in self.shards)]
        self._indexes: dict[int, np.ndarray] = {}
        self._cache = None
        if cache is not None and self.store.remote:
            self._cache = DiskCache(cache, cache_gb, (shard.sha256 for shard in self.shards))

    def __len__(self) -> int:
        return self.starts[-1]

    @cached_property
    def payload(self) -> Payload:
        return payload_for(self.recipe)

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256("".join(shard.sha256 for shard in self.shards).encode()).hexdigest()[:16]

    def index(self, shard: ShardInfo) -> np.ndarray:
        """A record for each sample: `key` (bytes), and the `offset`, `size` and `crc32` of its members."""
        # In the cache, a shard's index follows the shard.
        data = self._cache.read(shard.sha256, shard.bytes) if self._cache else b""
        if not data or hashlib.sha256(data).hexdigest() != shard.index_sha256:
            data = self.read_checked(shard.index_file, shard.index_sha256)
            if self._cache:
                self._cache.write(shard.sha256, shard.bytes, data, shard.bytes + len(data))
        return np.load(io.BytesIO(data))

    def table(self, shard: ShardInfo) -> list[SampleRow]:
        return decode_table(self.read_checked(shard.table_file, shard.table_sha256))

    def sample(self, number: int) -> Sample:
        """Any sample, from any thread. Its shard's index is kept."""
        which = bisect_right(self.starts, number) - 1
        shard = self.shards[which]
        if which not in self._indexes:
            with _INDEX_LOCKS[os.getpid(), which % 64]:  # or each thread would fetch it
                if which not in self._indexes:
                    self._indexes[which] = self.index(shard)
        entry = self._indexes[which][number - self.starts[which]].item()
        if sample := self._cached(shard, entry):
            return sample
        key, offset, size, crc = entry
        with self._reading(shard.tar_file):
            packed = self.store.read_range(shard.tar_file, offset, size)
        sample = checked_sample(self.store.url(shard.tar_file), key, packed, size, crc)
        self._keep(shard, offset, sample)
        return sample

    def samples(self, shard: ShardInfo, places: Sequence[int]) -> Iterator[Sample]:
        """The samples at these rising places of a shard. Neighbours come in one read."""
        entries, url, first = self.index(shard)[list(places)].tolist(), self.store.url(shard.tar_file), 0
        for after, (_, offset, size, _) in enumerate(entries, 1):
            start, end = entries[first][1], offset + size
            if after == len(entries) or entries[after][1] > end or end - start > _CHUNK:
                with self._reading(shard.tar_file):
                    data = self.store.read_range(shard.tar_file, start, end - start)
                yield from split_shard(url, entries[first:after], iter([data]))
                first = after

    def scan(self, shard: ShardInfo, wanted: range) -> Iterator[Sample]:
        """Adjacent samples of a shard. From the first that is not in the cache, they come in one request."""
        name, left = shard.tar_file, deque(self.index(shard)[wanted.start : wanted.stop].tolist())
        while left and (sample := self._cached(shard, left[0])):
            left.popleft()
            yield sample
        if not left:
            return
        chunks = self.store.chunks(name, _CHUNK, left[0][1], left[-1][1] + left[-1][2])
        with self._reading(name), closing(chunks):
            for entry, sample in zip(
                left, split_shard(self.store.url(name), list(left), chunks), strict=True
            ):
                self._keep(shard, entry[1], sample)
                yield sample

    def read_checked(self, name: str, sha256: str) -> bytes:
        with self._reading(name):
            return read_checked(self.store, name, sha256)

    def chunks(self, name: str) -> Iterator[bytes]:
        """A file of any size, in pieces."""
        with self._reading(name):
            yield from self.store.chunks(name, _CHUNK)

    def pretrained_files(self) -> dict[str, bytes]:
        """config.json and the tokenizer's files."""
        names = [name for name in self.info.files if "/" not in name and name != REJECTED_FILE]
        return {name: self.read_checked(name, self.info.files[name]) for name in names}

    def rejections(self) -> Iterator[Rejection]:
        with self._reading(REJECTED_FILE):
            for line in self.store.lines(REJECTED_FILE):
                try:
                    fields = json.loads(line)
                    rejection = Rejection(**{**fields, "reason": Reason(fields["reason"])})
                    if rejection.row >= self.info.counts.rows:  # of an append that is not yet published
                        continue
                except (ValueError, TypeError, KeyError):
                    raise DatasetError(f"{self.store.url(REJECTED_FILE)} is damaged: {line[:80]!r}") from None
                yield rejection

    def _cached(self, shard: ShardInfo, entry: tuple[Any, ...]) -> Sample | None:
        key, offset, size, crc = entry
        if self._cache:
            with suppress(DatasetError):
                packed = self._cache.read(shard.sha256, offset, size)
                return checked_sample(self.store.url(shard.tar_file), key, packed, size, crc)
        return None

    def _keep(self, shard: ShardInfo, offset: int, sample: Sample) -> None:
        if self._cache:
            self._cache.write(shard.sha256, offset, sample.packed)

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DatasetError(f"cannot read {self.store.url(name)}: {error.strerror}") from error

    def _read_info(self) -> DatasetInfo:
        with self._reading(INFO_FILE):
            try:
                text = self.store.read(INFO_FILE)
            except (FileNotFoundError, NotADirectoryError):
                for job, mark in MARKS.items():
                    if self.store.exists(mark):
                        raise DatasetError(
                            f"{self.store.root} is not finished: run its `prep {job}` command again"
                        ) from None
                raise UsageError(f"{self.store.root} is not a dataset: it has no {INFO_FILE}") from None
        url = self.store.url(INFO_FILE)
        try:
            fields = json.loads(text)
            if (version := fields["format_version"]) not in FORMAT_VERSIONS:
                raise DatasetError(f"{url} has format version {version!r}: upgrade prep")
            return DatasetInfo.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            cause = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
        except (KeyError, TypeError):
            cause = "it has no format_version"
        except (ValueError, RecursionError) as error:
            cause = str(error)
        raise DatasetError(f"{url} is damaged: {cause}")
