"""Knowing media by its bytes, whatever its name and place. Datasets store these ids, so they never change."""

import os
from typing import IO

from xxhash import xxh3_128

_WHOLE = 64 << 20
_CHUNK = 1 << 18  # it is still in the processor's cache when it is hashed
_BLOCKS, _BLOCK = 32, 1 << 15  # each is a request where the file is remote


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
