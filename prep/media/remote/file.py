"""A remote file that can seek, and that fetches each byte about once however it is read."""

import errno
import io
import os
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from typing import IO, Any, TypeVar

from prep.errors import MediaError, Reason
from prep.media.disk import temporary_file
from prep.media.locations import as_os_error
from prep.media.remote.transfer import END, Answer, Request, Transfer

_Result = TypeVar("_Result")
_SMALLEST = 32 << 10
_LARGEST = 16 << 20
_MOST_PIECES = 64
_MOST_SKIPPED = 64 << 20


class RemoteFile(io.BufferedIOBase):
    """A request after a seek is small, and requests grow for as long as reading goes on in order.

    `first` bytes are fetched on opening. The latest pieces stay in memory, up to `kept` bytes.
    """

    mode = "rb"

    def __init__(self, url: str, request: Request, first: int = _SMALLEST, kept: int = 2 * _LARGEST) -> None:
        self.name, self.blocksize, self._request, self._kept = url, first, request, kept
        self._pieces: dict[int, bytes] = {}  # by their offsets, with the one used last at the end
        self._position = self._run_start = self._run_stop = 0
        self._in_order = True
        self.failure: OSError | None = None  # a decoder may take it for the end of the file, or for damage
        self._copy: IO[bytes] | None = None
        with as_os_error(url):
            self._opening = opening = Transfer(request, 0, first)
            size = opening.first.size
            if size is None and not opening.first.ignores_range:
                opening.close()
                self._opening = opening = Transfer(request)
            if size is None or (opening.first.ignores_range and size > first):
                # The one answer that such a server gives is copied to disk, as far as it is needed.
                opening.stop, self._copy = END, temporary_file()
            else:
                with closing(opening):
                    self._keep(0, opening.read())
            self.size: int = self._copy_up_to(END) if size is None else size
        self.version = opening.first.version

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), self.name)
        self._position = position
        return position

    def read(self, size: int | None = -1, /) -> bytes:
        parts, left = [], END if size is None or size < 0 else size
        while left and (part := self._ahead(left)):
            parts.append(part)
            self._position, left = self._position + len(part), left - len(part)
        return b"".join(parts)

    def read1(self, size: int = -1, /) -> bytes:
        return self.read(_SMALLEST if size < 0 else size)

    def peek(self, size: int = 0, /) -> bytes:
        """Without this, `readline` would take one byte at a time."""
        return bytes(self._ahead(max(size, 1024)))

    def close(self) -> None:
        self._pieces.clear()
        if self._copy:
            self._opening.close()
            with suppress(OSError):  # closing flushes, which fails again on a full disk
                self._copy.close()
        super().close()

    def _ahead(self, size: int) -> bytes | memoryview:
        """Up to `size` bytes from the position on."""
        if self.failure:
            raise self.failure
        try:
            stop = min(self._position + size, self.size)
            return self._between(self._position, stop) if self._position < stop else b""
        except OSError as error:
            self.failure = error
            raise

    def _between(self, at: int, stop: int) -> bytes | memoryview:
        if self._copy:
            with as_os_error(self.name):
                self._copy_up_to(stop)
            self._copy.seek(at)
            return self._copy.read(stop - at)
        for start, piece in reversed(self._pieces.items()):
            if start <= at < start + len(piece):
                self._pieces[start] = self._pieces.pop(start)
                return memoryview(piece)[at - start : stop - start]
        # An archive's last bytes are read backwards in small steps, so they are fetched together.
        start = min(
            at, max([self.size - _SMALLEST, *(p + len(b) for p, b in self._pieces.items() if p < at)])
        )
        return memoryview(self._fetch(start, stop))[at - start : stop - start]

    def _fetch(self, start: int, needed: int) -> bytes:
        if not 0 <= start - self._run_stop <= _SMALLEST:  # a short gap costs less than a request
            self._run_start, self._in_order = start, False
        # A reader that has jumped before will jump again, and what was fetched ahead of it is then wasted.
        run = start - self._run_start
        ahead = min(max(4 * run if self._in_order else run // 2, _SMALLEST), _LARGEST)
        stop = min(max(needed, start + ahead), self.size, *(at for at in self._pieces if at > start))
        with as_os_error(self.name), closing(Transfer(self._request, start, stop)) as transfer:
            self._opening.require_same_file(transfer.first)
            return self._keep(start, transfer.read())

    def _keep(self, start: int, piece: bytes) -> bytes:
        self._pieces[start], self._run_stop = piece, start + len(piece)
        while len(self._pieces) > _MOST_PIECES or sum(map(len, self._pieces.values())) > self._kept:
            del self._pieces[next(iter(self._pieces))]
        return piece

    def _copy_up_to(self, stop: int) -> int:
        assert self._copy
        self._copy.seek(0, os.SEEK_END)
        while (left := stop - self._opening.position) > 0:
            if not self._copy.write(self._opening.read(min(max(left, _SMALLEST), _LARGEST))):
                break
        return self._opening.position


def unless_unread(
    media: object, results: Iterator[tuple[int, _Result]], count: int
) -> Iterator[tuple[int, _Result | MediaError]]:
    """The `count` numbered results of decoding `media`. Once a server has failed it, the rest say that."""
    if not isinstance(media, RemoteFile):
        yield from results
        return
    left = set(range(count))
    try:
        for index, result in results:
            if media.failure:
                break
            left.remove(index)
            yield index, result
    except Exception:
        if not media.failure:
            raise
    if media.failure:
        error = MediaError(Reason.UNREADABLE, f"cannot be read: {media.failure.strerror}")
        yield from ((index, error) for index in sorted(left))


class RangedReads:
    """Gives an fsspec file system that has `request_range` our way of reading."""

    def request_range(self, path: str, start: int, stop: int) -> Answer:
        raise NotImplementedError

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        start, end = start or 0, END if end is None else end
        if start >= end:
            return b""
        with closing(Transfer(partial(self.request_range, path), start, end)) as transfer:
            if transfer.first.ignores_range and start > _MOST_SKIPPED:
                raise OSError(
                    errno.EIO,
                    "the server ignores Range requests, so each part of this file would cost all before it:"
                    " copy the file, or use another server",
                )
            return transfer.read()

    def open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        if mode == "rb":
            return RemoteFile(path, partial(self.request_range, path))
        return super().open(path, mode, **options)  # type: ignore[misc]


def requester(fs: Any, url: str) -> Request:
    """How to ask any file system for ranges of a file."""
    if isinstance(fs, RangedReads):
        return partial(fs.request_range, url)

    def request(start: int, _: int) -> Answer:
        file = fs.open(url, "rb", cache_type="none")
        if not file.seekable():
            return Answer(0, None, file.read, file.close, ignores_range=True)
        size = file.seek(0, os.SEEK_END)
        file.seek(start)
        return Answer(start, size, file.read, file.close)

    return request
