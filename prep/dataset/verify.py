"""Checking a dataset against what `dataset.json` says of it."""

import hashlib
import io
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from zlib import crc32

import numpy as np

from prep.dataset.info import INFO_FILE, REJECTED_FILE, ShardInfo
from prep.dataset.reader import DatasetReader
from prep.dataset.store import Store
from prep.dataset.table import SampleRow, decode_table
from prep.dataset.tar import split_sample
from prep.errors import DatasetError
from prep.recipe import Recipe

DAMAGE_FOLDER = "plan/damaged"  # a file for each shard that the next build should check and make again
_CHUNK = 8 << 20
_THREADS = 4


def verify_dataset(
    reader: DatasetReader, counting: Callable[[Iterable[ShardInfo]], Iterable[ShardInfo]] = iter
) -> Iterator[str]:
    """A message for each problem. `counting` sees the shards go by, for a progress bar."""
    store, info = reader.store, reader.info
    yield from _check_lists(reader)
    repairable = store.exists("plan")
    with ThreadPoolExecutor(_THREADS) as threads:
        results = threads.map(lambda shard: check_shard(store, shard, info.recipe), info.shards)
        for shard, problem in zip(counting(info.shards), results, strict=True):
            if problem and repairable:
                with suppress(OSError):  # storage that is read-only can still be verified
                    store.write(f"{DAMAGE_FOLDER}/{shard.name}", problem.encode(errors="replace"))
            if problem:
                yield problem


def check_shard(store: Store, shard: ShardInfo, recipe: Recipe | None = None) -> str | None:
    """What is wrong with a shard, its index or its table. With a recipe, members are checked too."""
    name = shard.index_file
    try:
        index = np.load(io.BytesIO(_read(store, name, shard.index_sha256)))
        name = shard.table_file
        keys = [row.key.encode() for row in decode_table(_read(store, name, shard.table_sha256), SampleRow)]
        name = shard.tar_file
        if len(index) != shard.samples or keys != index["key"].tolist():
            raise DatasetError(f"its index and table do not hold the {shard.samples} samples of {INFO_FILE}")
        _check_tar(store, shard, index, recipe)
    except FileNotFoundError:
        return f"{store.url(name)} is missing"
    except OSError as error:
        return f"{store.url(name)} cannot be read: {error.strerror}"
    except DatasetError as error:
        return f"{store.url(name)} is damaged: {error}"
    return None


def _read(store: Store, name: str, sha256: str) -> bytes:
    data = store.read(name)
    if hashlib.sha256(data).hexdigest() != sha256:
        raise DatasetError("it does not match its checksum")
    return data


def _check_tar(store: Store, shard: ShardInfo, index: np.ndarray, recipe: Recipe | None) -> None:
    digest, chunks, buffer = hashlib.sha256(), store.chunks(shard.tar_file, _CHUNK), bytearray()
    members = recipe and _members(recipe)
    for key, _, size, checksum in index.tolist():
        while len(buffer) < size:
            if not (chunk := next(chunks, b"")):
                raise DatasetError(f"it is cut short in sample {key.decode()}")
            digest.update(chunk)
            buffer += chunk
        sample = bytes(buffer[:size])
        del buffer[:size]
        if crc32(sample) != checksum:
            raise DatasetError(f"sample {key.decode()} does not match its checksum")
        if members and split_sample(sample).keys() != members:
            raise DatasetError(f"sample {key.decode()} does not have the members that the recipe calls for")
    for chunk in chunks:
        digest.update(chunk)
    if digest.hexdigest() != shard.sha256:
        raise DatasetError("it does not match its checksum")


def _members(recipe: Recipe) -> set[str]:
    frames = {"jpg"} if recipe.frames == 1 else {f"{number:03d}.jpg" for number in range(recipe.frames or 0)}
    return (frames if recipe.storage == "jpeg" else {"frames.npy"}) | {"tokens.npy", "txt", "json"}


def _check_lists(reader: DatasetReader) -> Iterator[str]:
    store, info = reader.store, reader.info
    for name, sha256 in info.files.items():
        digest, lines = hashlib.sha256(), 0
        try:
            for chunk in reader.chunks(name):
                digest.update(chunk)
                lines += chunk.count(b"\n")
        except DatasetError as error:
            yield str(error)
            continue
        if digest.hexdigest() != sha256:
            yield f"{store.url(name)} is damaged: it does not match its checksum"
        elif name == REJECTED_FILE and lines != info.counts.rejected:
            yield f"{store.url(INFO_FILE)} counts {info.counts.rejected} rejections, and {name} has {lines}"
    if (samples := sum(shard.samples for shard in info.shards)) != info.counts.samples:
        yield f"{store.url(INFO_FILE)} counts {info.counts.samples} samples, and its shards have {samples}"
