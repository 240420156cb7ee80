"""Local files whose errors name them. The system gives no name when a write, a sync or a close fails."""

import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any


@contextmanager
def naming(path: str) -> Iterator[None]:
    """An error of the system that names no file gets this path."""
    try:
        yield
    except OSError as error:
        if error.filename is None and error.errno:
            error.filename = path
        raise


class _NamingFile(io.FileIO):
    def __init__(self, file: str | int, mode: str, shown: str) -> None:
        self._shown = shown
        super().__init__(file, mode)

    def write(self, data: Any, /) -> int:
        with naming(self._shown):
            return super().write(data)

    def close(self) -> None:
        with naming(self._shown):
            super().close()


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    """The file's position stays. No other thread may use it meanwhile, since Windows has no `pread`."""
    if hasattr(os, "pread"):
        return os.pread(descriptor, size, offset)
    position = os.lseek(descriptor, 0, os.SEEK_CUR)
    os.lseek(descriptor, offset, os.SEEK_SET)
    data = os.read(descriptor, size)
    os.lseek(descriptor, position, os.SEEK_SET)
    return data


def new_file(path: str, shown: str | None = None) -> IO[bytes]:
    """A file to write, which must not exist yet. Its errors name `shown`, or else `path`."""
    return io.BufferedWriter(_NamingFile(path, "xb", shown or path))


def temporary_file(buffer_size: int = io.DEFAULT_BUFFER_SIZE) -> IO[bytes]:
    """A file that goes when it is closed. It has no name, so its errors name the temporary folder."""
    with tempfile.TemporaryFile(buffering=0) as file:
        return io.BufferedRandom(
            _NamingFile(os.dup(file.fileno()), "r+b", tempfile.gettempdir()), buffer_size
        )
