"""One stored sample, and its members as arrays."""

import io
import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from isal.isal_zlib import crc32

from prep.dataset.tar import pack_sample, split_sample
from prep.errors import DatasetError


class Sample(NamedTuple):
    """A sample as its shard holds it, checked against its checksum."""

    shard: str  # path or URL
    key: str
    packed: bytes  # its tar members, which can be copied into another shard as they are
    members: dict[str, memoryview]

    def description(self) -> dict[str, Any]:
        return json.loads(bytes(self.member("json")))

    def tokens(self, context_length: int) -> np.ndarray:
        """A row for each caption."""
        return self.array("tokens.npy", np.int32, (context_length,))

    def changed(self, about: dict[str, Any], ids: np.ndarray | None = None, key: str = "") -> "Sample":
        """The same frames with another description, and with the `ids` of its captions if those are new."""
        members: dict[str, Any] = self.members | {"json": json.dumps(about, ensure_ascii=False).encode()}
        if ids is not None:
            members |= {"tokens.npy": to_npy(ids), "txt": "".join(about["captions"][:1]).encode()}
        packed = pack_sample(key or self.key, members)
        return Sample(self.shard, key or self.key, packed, split_sample(packed))

    def member(self, suffix: str) -> memoryview:
        if suffix not in self.members:
            raise self.damaged(f"has no {suffix}")
        return self.members[suffix]

    def array(self, suffix: str, dtype: type[np.generic], row_shape: tuple[int, ...]) -> np.ndarray:
        """A `.npy` member, without copying it. Only the tokens of an uncaptioned sample have no rows."""
        data = self.member(suffix)
        try:
            found = from_npy(data)
            is_whole = found.size or suffix == "tokens.npy"
            if (found.dtype, found.shape[1:]) != (dtype, row_shape) or not is_whole:
                raise ValueError(f"it is {found.dtype} {list(found.shape)}, which the recipe does not make")
            return found
        except ValueError as error:
            raise self.damaged(f"has a bad {suffix}: {error}") from None

    def damaged(self, cause: str) -> DatasetError:
        return DatasetError(f"{self.shard} is damaged: sample {self.key} {cause}")


def checked_sample(shard: str, key: bytes, packed: bytes, size: int, checksum: int) -> Sample:
    if len(packed) != size or crc32(packed) != checksum:
        cause = "is cut short" if len(packed) < size else "does not match its checksum"
        raise Sample(shard, key.decode(), packed, {}).damaged(cause)
    return Sample(shard, key.decode(), packed, split_sample(packed))


def split_shard(shard: str, entries: list[Any], chunks: Iterator[bytes]) -> Iterator[Sample]:
    """The samples of rising index records, from the bytes that begin with the first of them."""
    held, at = io.BytesIO(), entries[0][1]
    for key, offset, size, checksum in entries:
        while (gap := offset - at) > 0:
            if not (passed := len(held.read(gap))):
                if not (chunk := next(chunks, b"")):
                    break
                held = io.BytesIO(chunk)
            at += passed
        packed, at = held.read(size), offset + size
        while len(packed) < size and (chunk := next(chunks, b"")):
            held = io.BytesIO(chunk)
            packed += held.read(size - len(packed))
        yield checked_sample(shard, key, packed, size, checksum)


def from_npy(data: bytes | memoryview) -> np.ndarray:
    """The array that `to_npy` wrote, without copying it."""
    start = 10 + int.from_bytes(data[8:10], "little")
    shape, fortran, dtype = _npy_header(bytes(data[:start]))
    if fortran:
        raise ValueError("it is in Fortran's order, which the recipe does not make")
    return np.frombuffer(memoryview(data)[start:], dtype).reshape(shape)


@lru_cache(256)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Parsing one takes longer than the rest of a sample's Python, and a dataset has only a few."""
    file = io.BytesIO(header)
    np.lib.format.read_magic(file)
    return np.lib.format.read_array_header_1_0(file)


def to_npy(array: np.ndarray) -> bytes:
    """The bytes that `np.save` writes for the array in C order."""
    return _header_for(array.shape, array.dtype) + array.tobytes()


@lru_cache(256)
def _header_for(shape: tuple[int, ...], dtype: np.dtype) -> bytes:
    fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), fields)
    return file.getvalue()
