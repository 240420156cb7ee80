"""Reading a dataset or a view of one, with every byte checked against its checksum."""

import copy
import hashlib
import json
import os
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from itertools import accumulate
from threading import Lock
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, get_args

import numpy as np
from pydantic import ValidationError

from prep.dataset.info import FORMAT_VERSION, INFO_FILE, MARKS, REJECTED_FILE, DatasetInfo, Parent, ShardInfo
from prep.dataset.payloads import Payload, payload_for
from prep.dataset.sample import Sample, checked_sample, from_npy, split_shard
from prep.dataset.table import SampleRow
from prep.dataset.view import KEYS_FILE, CaptionFiles, ChangedCaptions, choice_digest, described, places_of
from prep.errors import DatasetError, Reason, UsageError
from prep.manifest.rows import Rejection
from prep.media.cache import DEFAULT_GB, DiskCache
from prep.media.store import Store

if TYPE_CHECKING:  # A loader of a whole dataset does without pyarrow, which takes long to import.
    import pyarrow as pa

    from prep.text.tokenizer import Tokenizer

_CHUNK = 8 << 20
_WORTH_A_REQUEST = 2 << 20  # a server sends fewer unwanted bytes sooner than it answers again
# Each process has its own, since a fork may come while one is held.
_INDEX_LOCKS: defaultdict[tuple[int, int], Lock] = defaultdict(Lock)
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
MISMATCH = "it does not match its checksum"


class _Pick(NamedTuple):
    which: int  # of the parent's shards
    places: np.ndarray  # in that shard, rising


class Selection:
    """A dataset, and the samples and captions of it that count: all of them, or those of a view.

    A view reads like a smaller dataset. Its samples are numbered from 0 through its shards, each of which is
    the chosen part of one of its `parent`'s. No file is kept open, so it pickles and forks.

    Args:
        location: the folder or URL of a dataset or a view.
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
        _views: tuple[str, ...] = (),
    ) -> None:
        self.store = Store(location)
        self.parent: Selection | None = None
        self._picks: dict[str, _Pick] = {}
        self._cache = None
        self._describe(read_info(self.store))
        changed = {one.name: one.table_sha256 for one in self.shards if self.info.view and one.table_sha256}
        self._caption_files = CaptionFiles(self.store, changed)
        if self.info.view:
            self._find_parent(self.info.view, (*_views, self.store.root), cache=cache, cache_gb=cache_gb)
        elif cache is not None and self.store.remote:
            self._cache = DiskCache(cache, cache_gb, (shard.sha256 for shard in self.shards))

    def __len__(self) -> int:
        return self.starts[-1]

    @property
    def whole(self) -> "Selection":
        """The dataset that has the shards."""
        return self if self.parent is None else self.parent.whole

    @property
    def is_in_memory(self) -> bool:
        """Whether `only` made it, so that `store` is another's."""
        return self.parent is not None and self.store is self.parent.store

    @property
    def changes_captions(self) -> bool:
        return bool(self._caption_files.checksums)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256("".join(shard.sha256 for shard in self.shards).encode()).hexdigest()[:16]

    @cached_property
    def payload(self) -> Payload:
        return payload_for(self.recipe)

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        from prep.text.pretrained import load_pretrained

        return load_pretrained(self.recipe.replace(tokenizer=self.store.root))[1]

    def only(self, numbers: np.ndarray, captions: CaptionFiles | None = None) -> "Selection":
        """A view in memory, of the samples with these rising numbers. It has no folder to write to."""
        part, shards = copy.copy(self), []
        part.parent, part._picks = self, {}
        part._caption_files = captions or CaptionFiles(self.store, {})
        bounds = np.searchsorted(numbers, self.starts)
        for which in np.flatnonzero(np.diff(bounds)).tolist():
            shard = self.shards[which]
            places = (np.asarray(numbers[bounds[which] : bounds[which + 1]]) - self.starts[which]).astype(
                "u4"
            )
            part._picks[shard.name] = _Pick(which, places)
            changed = part._caption_files.checksums.get(shard.name, "")
            sizes = {"samples": len(places), "bytes": shard.bytes * len(places) // shard.samples}
            digests = {"sha256": choice_digest(shard, places, changed), "table_sha256": changed}
            shards.append(shard.model_copy(update=sizes | digests))
        counts = self.info.counts.model_copy(update={"samples": len(numbers)})
        part._describe(self.info.model_copy(update={"shards": shards, "counts": counts}))
        return part

    def parent_shard(self, shard: ShardInfo) -> ShardInfo:
        assert self.parent is not None
        return self.parent.shards[self._picks[shard.name].which]

    def places(self, shard: ShardInfo) -> np.ndarray:
        """Where the samples of a view's shard are in its parent's."""
        return self._picks[shard.name].places

    def numbers_in_whole(self) -> np.ndarray:
        if self.parent is None:
            return np.arange(len(self))
        parts = [np.int64(self.parent.starts[which]) + places for which, places in self._picks.values()]
        return self.parent.numbers_in_whole()[np.concatenate([np.arange(0), *parts])]

    def narrowed(self, shard: ShardInfo, table: "pa.Table") -> "pa.Table":
        """This view's rows, of a table that has one for each sample of the parent's shard."""
        places = self.places(shard)
        return table if len(places) == len(table) else table.take(arrow_numbers(places))

    def captions(self, shard: ShardInfo) -> list[list[str] | None] | None:
        """Each sample's captions where they are not the parent's. None when no sample's differ."""
        if not (changed := self.changed_captions(shard)):
            return None
        texts = {key: [one.text for one in found] for key, found in changed.by_key().items()}
        return [texts.get(key.decode()) for key in self.index(shard)["key"].tolist()]

    def changed_captions(self, shard: ShardInfo) -> ChangedCaptions | None:
        store, checksums = self._caption_files
        if shard.name not in checksums:
            return None
        return ChangedCaptions(_parquet(_read(store, CaptionFiles.file(shard), checksums[shard.name])).read())

    def index(self, shard: ShardInfo) -> np.ndarray:
        """A record for each sample: `key` (bytes), and the `offset`, `size` and `crc32` of its members."""
        if self.parent is not None:
            return self.parent.index(self.parent_shard(shard)).take(self.places(shard))
        # In the cache, a shard's index follows the shard.
        data = self._cache.read(shard.sha256, shard.bytes) if self._cache else b""
        if not data or hashlib.sha256(data).hexdigest() != shard.index_sha256:
            data = self.read_checked(shard.index_file, shard.index_sha256)
            if self._cache:
                self._cache.write(shard.sha256, shard.bytes, data, shard.bytes + len(data))
        return from_npy(data)

    def content_digest(self, shard: ShardInfo, records: np.ndarray) -> str:
        """Stands for the samples with these index records, wherever in the shard they lie."""
        fields = records["key"].astype("S24"), records["size"], records["crc32"]
        digest, level = hashlib.sha256(b"".join(field.tobytes() for field in fields)), self
        while level.parent is not None:
            digest.update(level._caption_files.checksums.get(shard.name, "").encode())
            level = level.parent
        return digest.hexdigest()

    def columns(self, shard: ShardInfo, fields: Sequence[str]) -> "pa.Table":
        """Those of the build's table. One that it did not yet measure is NULL."""
        import pyarrow as pa

        if self.parent is not None:
            changed = self.changed_captions(shard) if {"caption", "captions", "tokens"} & {*fields} else None
            wanted = list(dict.fromkeys([*fields, "key"])) if changed else fields
            table = self.narrowed(shard, self.parent.columns(self.parent_shard(shard), wanted))
            return changed.applied(table["key"], table.select(fields)) if changed else table
        table = _parquet(self.read_checked(shard.table_file, shard.table_sha256)).read(fields, False)
        if table.num_columns == len(fields):
            return table
        found = dict(zip(table.column_names, table.columns, strict=True))
        kinds = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
        for name in {*fields} - found.keys():
            hint = SampleRow.__annotations__[name]
            found[name] = pa.nulls(shard.samples, kinds[(get_args(hint) or [hint])[0]])
        return pa.Table.from_arrays([found[name] for name in fields], list(fields))

    def table(self, shard: ShardInfo) -> list[SampleRow]:
        return list(map(SampleRow, *self.columns(shard, SampleRow._fields).to_pydict().values()))

    def sample(self, number: int) -> Sample:
        """Any sample, from any thread. Its shard's index is kept."""
        which = bisect_right(self.starts, number) - 1
        shard, place = self.shards[which], number - self.starts[which]
        if which not in self._kept:
            with _INDEX_LOCKS[os.getpid(), which % 64]:  # or each thread would fetch it
                if which not in self._kept:
                    read = self.index if self.parent is None else self.changed_captions
                    self._kept[which] = read(shard)
        if self.parent is not None:
            theirs, places = self._picks[shard.name]
            sample = self.parent.sample(self.parent.starts[theirs] + int(places[place]))
            return self._recaptioned(sample, self._kept[which])
        entry = self._kept[which][place].item()
        if cached := self._cached(shard, entry):
            return cached
        key, offset, size, crc = entry
        with _reading(self.store, shard.tar_file):
            packed = self.store.read_range(shard.tar_file, offset, size)
        sample = checked_sample(self.store.url(shard.tar_file), key, packed, size, crc)
        self._keep(shard, offset, sample)
        return sample

    def samples(self, shard: ShardInfo, places: Sequence[int]) -> Iterator[Sample]:
        """The samples at these rising places of a shard. No request stays open while the caller works."""
        if self.parent is not None:
            yield from self._from_parent(self.parent.samples, shard, places)
            return
        entries = self.index(shard)[list(places)].tolist()
        for run in _runs(entries, _CHUNK, _WORTH_A_REQUEST * self.store.remote):
            with _reading(self.store, shard.tar_file):
                data = self.store.read_range(shard.tar_file, run[0][1], run[-1][1] + run[-1][2] - run[0][1])
            yield from split_shard(self.store.url(shard.tar_file), run, iter([data]))

    def scan(self, shard: ShardInfo, places: Sequence[int]) -> Iterator[Sample]:
        """As `samples`, through the cache, and in one request, which passes over those between."""
        if self.parent is not None:
            yield from self._from_parent(self.parent.scan, shard, places)
            return
        name, left = shard.tar_file, deque(self.index(shard)[list(places)].tolist())
        while left and (sample := self._cached(shard, left[0])):
            left.popleft()
            yield sample
        for run in _runs(list(left), shard.bytes, shard.bytes * self.store.remote):
            chunks = self.store.chunks(name, _CHUNK, run[0][1], run[-1][1] + run[-1][2])
            with _reading(self.store, name), closing(chunks):
                for entry, sample in zip(run, split_shard(self.store.url(name), run, chunks), strict=True):
                    self._keep(shard, entry[1], sample)
                    yield sample

    def read_checked(self, name: str, sha256: str) -> bytes:
        return _read(self.store, name, sha256)

    def pretrained_files(self) -> dict[str, bytes]:
        """config.json and the tokenizer's files."""
        names = [name for name in self.info.files if "/" not in name and name != REJECTED_FILE]
        return {name: self.read_checked(name, self.info.files[name]) for name in names}

    def rejections(self) -> Iterator[Rejection]:
        store = self.whole.store
        with _reading(store, REJECTED_FILE):
            for line in store.lines(REJECTED_FILE):
                try:
                    fields = json.loads(line)
                    rejection = Rejection(**{**fields, "reason": Reason(fields["reason"])})
                    if rejection.row >= self.info.counts.rows:  # of a later append
                        continue
                except (ValueError, TypeError, KeyError):
                    raise DatasetError(f"{store.url(REJECTED_FILE)} is damaged: {line[:80]!r}") from None
                yield rejection

    def _describe(self, info: DatasetInfo) -> None:
        self.info, self.recipe, self.shards = info, info.recipe, info.shards
        self.starts = [0, *accumulate(shard.samples for shard in self.shards)]
        self._kept: dict[int, Any] = {}  # for `sample`: a shard's index, or in a view its changed captions

    def _find_parent(self, recorded: Parent, views: tuple[str, ...], **caching: Any) -> None:
        file = _parquet(self.read_checked(KEYS_FILE, self.info.files.get(KEYS_FILE, "")))
        places = np.from_dlpack(file.read(["place"])["place"].combine_chunks())
        if len(places) != len(self):
            raise DatasetError(f"{self.store.url(INFO_FILE)} is damaged: it disagrees with {KEYS_FILE}")
        problem = None
        for location in (one for one in places_of(self.store, recorded) if one not in views):
            try:
                with _reading(store := Store(location), INFO_FILE), store.if_shown():
                    if store.exists(INFO_FILE):
                        self.parent = Selection(location, _views=views, **caching)
                        return self._pick(self.parent, places, file)
            except DatasetError as error:
                problem = problem or error
        raise DatasetError(
            f"{self.store.root} is a view, and its parent cannot be used: {problem}"
            if problem
            else f"{self.store.root} is a view, and its parent {recorded.location} is gone: put it back, or"
            f" write its new place under `view` in {INFO_FILE}"
        )

    def _pick(self, parent: "Selection", places: np.ndarray, file: Any) -> None:
        numbers, keys = {shard.name: which for which, shard in enumerate(parent.shards)}, None
        for shard, start in zip(self.shards, self.starts, strict=False):
            own, which = places[start : start + shard.samples], numbers.get(shard.name, -1)
            if which >= 0 and shard.sha256 != choice_digest(parent.shards[which], own, shard.table_sha256):
                # Mending may have put samples between ours that could not be built at first.
                keys = file.read(["key"])["key"] if keys is None else keys
                index = parent.index(parent.shards[which])
                wanted = np.array(keys[start : start + shard.samples].to_pylist(), "S")
                own = np.flatnonzero(np.isin(index["key"], wanted))
                which = which if parent.content_digest(shard, index[own]) == shard.index_sha256 else -1
            if which < 0:
                raise DatasetError(
                    f"{parent.store.root} has changed, and its {shard.name} no longer holds the chosen"
                    " samples. Make the view again"
                )
            self._picks[shard.name] = _Pick(which, own)

    def _from_parent(self, read: Any, shard: ShardInfo, places: Sequence[int]) -> Iterator[Sample]:
        changed = self.changed_captions(shard)
        with closing(read(self.parent_shard(shard), self.places(shard)[list(places)].tolist())) as samples:
            for sample in samples:
                yield self._recaptioned(sample, changed)

    def _recaptioned(self, sample: Sample, changed: ChangedCaptions | None) -> Sample:
        if not changed or not (captions := changed.get(sample.key)):
            return sample
        about = described(sample.description(), captions)
        return sample.changed(about, self.tokenizer.encode(about["captions"]).ids)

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


def read_info(store: Store) -> DatasetInfo:
    with _reading(store, INFO_FILE):
        try:
            text = store.read(INFO_FILE)
        except (FileNotFoundError, NotADirectoryError):
            for job, mark in MARKS.items():
                if store.exists(mark):
                    raise DatasetError(
                        f"{store.root} is not finished: run its `prep {job}` command again"
                    ) from None
            raise UsageError(f"{store.root} is not a dataset: it has no {INFO_FILE}") from None
    url = store.url(INFO_FILE)
    try:
        fields = json.loads(text)
        if (version := fields["format_version"]) not in range(1, FORMAT_VERSION + 1):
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


def ahead(reader: Selection, read: Callable[[_Item], _Result], items: Sequence[_Item]) -> Iterator[_Result]:
    """`map`, with several items under way where each read waits on a network."""
    if not reader.whole.store.remote:
        yield from map(read, items)
        return
    with ThreadPoolExecutor(16) as threads:
        for first in range(0, len(items), 64):
            yield from threads.map(read, items[first : first + 64])


def read_checked(store: Store, name: str, sha256: str) -> bytes:
    data = store.read(name)
    if hashlib.sha256(data).hexdigest() != sha256:
        raise DatasetError(f"{store.url(name)} is damaged: {MISMATCH}")
    return data


def arrow_numbers(numbers: np.ndarray) -> "pa.Array":
    """`pyarrow.array` would import pandas, which takes 50 MB."""
    import pyarrow as pa

    data = pa.py_buffer(np.ascontiguousarray(numbers, np.int64))
    return pa.Array.from_buffers(pa.int64(), len(numbers), [None, data])


def _runs(entries: list[Any], most: int, gap: int) -> Iterator[list[Any]]:
    """Index records to fetch in one read. It ends before a larger gap, or once it is past `most` bytes."""
    first = 0
    for after, (_, offset, size, _) in enumerate(entries, 1):
        end = offset + size
        if after == len(entries) or entries[after][1] > end + gap or end - entries[first][1] > most:
            yield entries[first:after]
            first = after


def _read(store: Store, name: str, sha256: str) -> bytes:
    with _reading(store, name):
        return read_checked(store, name, sha256)


def _parquet(data: bytes) -> Any:
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data), pre_buffer=False)


@contextmanager
def _reading(store: Store, name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DatasetError(f"cannot read {store.url(name)}: {error.strerror}") from error
