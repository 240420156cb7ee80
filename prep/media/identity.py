"""Knowing media by its bytes, whatever its name and place. Datasets store these ids, so they never change."""

import os
import stat
from typing import IO, NamedTuple

from xxhash import xxh3_128, xxh32_intdigest

_WHOLE = 64 << 20
_CHUNK = 1 << 18  # it is still in the processor's cache when it is hashed
_BLOCKS, _BLOCK = 32, 1 << 15  # each is a request where the file is remote


class Identity(NamedTuple):
    """What a piece of media was when it was read."""

    media_id: str
    stamp: int = 0  # of its file; 0 for media that is no file of its own


def media_id(file: IO[bytes]) -> str:
    """XXH3-128 of all the bytes. Past 64 MiB, of the size and of blocks from the first byte to the last."""
    digest, size = xxh3_128(), file.seek(0, os.SEEK_END)
    if size <= _WHOLE:
        file.seek(0)
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    else:
        digest.update(size.to_bytes(8))
        for block in range(_BLOCKS):
            file.seek((size - _BLOCK) * block // (_BLOCKS - 1))
            digest.update(file.read(_BLOCK))
    return digest.hexdigest()


def file_stamp(path: str) -> int | None:
    """A number that changes whenever a local file does. None when there is no such file."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    # Unpacking and copying can keep the size and the time of a change, but nothing sets `st_ctime`.
    version = f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"
    return stamp_of(version) if stat.S_ISREG(found.st_mode) else None


def stamp_of(version: str) -> int:
    """The same for what a store calls the version of a file."""
    return xxh32_intdigest(version.encode()) if version else 0
