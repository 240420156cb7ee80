"""Checking a dataset against what `dataset.json` says of it."""

import hashlib
import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np

from prep.dataset.commit import checksum, journal
from prep.dataset.info import INFO_FILE, MARKS, REJECTED_FILE, ShardInfo
from prep.dataset.reader import MISMATCH, Selection, read_checked
from prep.dataset.sample import split_shard
from prep.dataset.table import decode_table
from prep.errors import DatasetError
from prep.media.locations import is_http
from prep.media.store import Store

DAMAGE_FOLDER = "plan/damaged"  # a file for each shard that the next build should check and make again
_CHUNK = 8 << 20
_THREADS = 4


def verify_dataset(
    reader: Selection, counting: Callable[[Iterable[ShardInfo]], Iterable[ShardInfo]] = iter
) -> Iterator[str]:
    """A message for each problem. `counting` sees the shards go by, for a progress bar."""
    store, info = reader.store, reader.info
    repairable = not is_http(store.root) and store.exists(MARKS["build"])
    yield from _check_lists(reader, ". Remove it to have it written again" * repairable)
    members = {*reader.payload.suffixes, "tokens.npy", "txt", "json"}
    with ThreadPoolExecutor(_THREADS) as threads:
        check = partial(_check_chosen, reader) if info.view else partial(check_shard, store, members=members)
        results = threads.map(check, info.shards)
        for shard, problem in zip(counting(info.shards), results, strict=True):
            if problem and repairable:
                with suppress(OSError):  # storage that is read-only can still be verified
                    store.write(f"{DAMAGE_FOLDER}/{shard.name}", problem.encode(errors="replace"))
            if problem:
                yield problem


def check_shard(store: Store, shard: ShardInfo, members: set[str] | None = None) -> str | None:
    """What is wrong with a shard, its index or its table. `members` are those that each sample must have."""
    name = shard.index_file
    try:
        index = np.load(io.BytesIO(read_checked(store, name, shard.index_sha256)))
        name = shard.table_file
        keys = [row.key.encode() for row in decode_table(read_checked(store, name, shard.table_sha256))]
        name = shard.tar_file
        if len(index) != shard.samples or keys != index["key"].tolist():
            return (
                f"{store.url(name)} is damaged: its index and table do not hold its {shard.samples} samples"
            )
        digest = hashlib.sha256()
        chunks = _passing_through(digest.update, store.chunks(name, _CHUNK))
        for sample in split_shard(store.url(name), index.tolist(), chunks):
            if members and sample.members.keys() != members:
                raise sample.damaged("does not have the members that the recipe calls for")
        deque(chunks, 0)
    except FileNotFoundError:
        return f"{store.url(name)} is missing"
    except OSError as error:
        return f"{store.url(name)} cannot be read: {error.strerror}"
    except DatasetError as error:
        return str(error)
    return None if digest.hexdigest() == shard.sha256 else f"{store.url(name)} is damaged: {MISMATCH}"


def _check_chosen(view: Selection, shard: ShardInfo) -> str | None:
    """A view is sound when its own samples are, whatever has happened to its parent's others."""
    try:
        view.table(shard)
        deque(view.samples(shard, range(shard.samples)), 0)
    except DatasetError as error:
        return str(error)
    return None


def _passing_through(see: Callable[[bytes], None], chunks: Iterator[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        see(chunk)
        yield chunk


def _check_lists(reader: Selection, remedy: str) -> Iterator[str]:
    store, info, noted = reader.store, reader.info, journal(reader.store)
    counted = {"samples": len(reader)}
    for name, sha256 in info.files.items():
        found = checksum(store, name)
        if found is None:
            yield f"{store.url(name)} is missing"
        elif found not in (sha256, *noted.get(name, ())):
            yield f"{store.url(name)} is damaged or edited: {MISMATCH}{remedy}"
        elif name == REJECTED_FILE and found == sha256:
            counted["rejected"] = sum(1 for _ in store.lines(name))
    for what, count in counted.items():
        if count != (stated := getattr(info.counts, what)):
            yield f"{store.url(INFO_FILE)} counts {stated} {what}, and there are {count}"
