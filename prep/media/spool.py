"""A temporary file for what can be read only once, or is slow to read again."""

import io
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import IO, Any, NamedTuple

from prep.media.disk import read_at, temporary_file


class Spool:
    """A source may have thousands of files, so they share one file here, which has no name to clean up."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    @cached_property
    def file(self) -> IO[bytes]:
        file = temporary_file()
        weakref.finalize(self, file.close)
        return file

    def add(self, chunks: Iterable[bytes]) -> "Extent":
        with tempfile.SpooledTemporaryFile(8 << 20) as gathered:  # other threads go on adding meanwhile
            for chunk in chunks:
                gathered.write(chunk)
            gathered.seek(0)
            with self._lock:
                start = self.file.tell()
                shutil.copyfileobj(gathered, self.file)
                self.file.flush()
                return Extent(self, start, self.file.tell() - start)

    def read(self, size: int, offset: int) -> bytes:
        with self._lock:
            return read_at(self.file.fileno(), size, offset)


class Extent(NamedTuple):
    spool: Spool
    start: int
    size: int

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_ExtentFile(self), 1 << 16)

    def lines(self) -> Iterator[bytes]:
        with self.open() as file:
            yield from file


class _ExtentFile(io.RawIOBase):
    def __init__(self, extent: Extent) -> None:
        self._extent, self._position = extent, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = max(offset + (0, self._position, self._extent.size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        spool, start, size = self._extent
        data = spool.read(max(min(len(buffer), size - self._position), 0), start + self._position)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
