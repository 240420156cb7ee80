"""Parts of remote files, kept on the local disk within a bound and shared by processes.

Each remote file has a sparse copy that fills as it is read. Its full size is set aside when it is first met.
Nothing records which parts are there: the reader checks what it gets against a checksum, and a hole or a
half-written part fails that check like any damage. So reading and writing need no lock.
"""

import hashlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from prep.errors import UsageError

DEFAULT_GB = 50.0
_FOLDER = "prep-cache"
_COPY = re.compile(r"[0-9a-f]{64}\.sparse")
_IDLE = 3600.0  # seconds without a read, after which another dataset may have a copy's room
_LOOK_AGAIN = 60.0


class DiskCache:
    """`own` identifies the content of each file of the dataset that is being read.

    A full cache keeps those, and the rest are read from the server each time. Under a shuffle, replacing the
    oldest would write every byte to the disk and find no more of them there.
    """

    def __init__(self, folder: str | os.PathLike[str], gb: float, own: Iterable[str]) -> None:
        if isinstance(gb, bool) or not isinstance(gb, int | float) or not 0 < gb < 1e9:
            raise UsageError(f"cache_gb is {gb!r}; it must be a number above 0")
        if not isinstance(folder, str | os.PathLike) or "://" in os.fspath(folder):
            raise UsageError(f"cache is {folder!r}; it must be a local folder")
        if not hasattr(os, "pread"):
            raise UsageError("cache needs Linux or macOS")
        self._folder = os.path.join(os.path.abspath(os.path.expanduser(folder)), _FOLDER)
        self._bound, self._own = int(gb * 2**30), set(map(_name, own))
        self._full_until = 0.0
        try:
            os.makedirs(self._folder, exist_ok=True)
            with self._ledger() as ledger:
                _note(ledger, self._make_room(0))
        except OSError as error:
            raise UsageError(f"cannot keep a cache in {os.fspath(folder)}: {error.strerror}") from None

    def read(self, content: str, offset: int, size: int | None = None) -> bytes:
        """What the copy has there, which the caller must check. Without a size, all up to its end."""
        with suppress(OSError), self._opened(content, os.O_RDONLY) as copy:
            size = max(os.fstat(copy).st_size - offset, 0) if size is None else size
            data = os.pread(copy, size, offset)
            with suppress(PermissionError):
                os.utime(copy)
            return data
        return b""

    def write(self, content: str, offset: int, data: bytes, whole: int | None = None) -> None:
        """Keep a part, if its file has a copy. Given the file's `whole` size, start one if there is room."""
        with suppress(OSError):  # a full disk only costs a later fetch
            if whole and not os.path.lexists(self._path(content)):
                self._admit(content, whole)
            with self._opened(content, os.O_WRONLY) as copy:
                if offset + len(data) <= os.fstat(copy).st_size:
                    os.pwrite(copy, data, offset)

    def _admit(self, content: str, size: int) -> None:
        if size > self._bound or time.time() < self._full_until:
            return
        with self._ledger() as ledger:
            if os.path.lexists(self._path(content)):
                return
            # The ledger saves listing the folder for each file. It is counted afresh when it says "full".
            used = int.from_bytes(os.pread(ledger, 8, 0))
            if not used or used + size > self._bound:
                used = self._make_room(size)
            if used + size > self._bound:
                self._full_until = time.time() + _LOOK_AGAIN
                return
            _note(ledger, used + size)
            with self._opened(content, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as copy:
                try:
                    os.ftruncate(copy, size)
                except OSError:
                    os.remove(self._path(content))
                    raise

    def _make_room(self, size: int) -> int:
        """Remove idle copies of other datasets until `size` fits, and any while the bound is passed."""
        with os.scandir(self._folder) as entries:
            ours = [
                one for one in entries if _COPY.fullmatch(one.name) and one.is_file(follow_symlinks=False)
            ]
        ours.sort(key=lambda one: (one.name in self._own, one.stat().st_mtime))
        used = sum(one.stat().st_size for one in ours)
        for one in ours:
            is_spare = one.name not in self._own and one.stat().st_mtime < time.time() - _IDLE
            if used + size * is_spare <= self._bound:
                break
            os.remove(one.path)
            used -= one.stat().st_size
        return used

    @contextmanager
    def _ledger(self) -> Iterator[int]:
        import fcntl

        descriptor = os.open(
            os.path.join(self._folder, "used.lock"), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666
        )
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would not do, were a worker forked meanwhile
            os.close(descriptor)

    @contextmanager
    def _opened(self, content: str, flags: int) -> Iterator[int]:
        descriptor = os.open(self._path(content), flags | os.O_NOFOLLOW, 0o666)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _path(self, content: str) -> str:
        return os.path.join(self._folder, _name(content))


def _name(content: str) -> str:
    """Hashed, because it comes from a remote file and must not be able to name a path."""
    return f"{hashlib.sha256(content.encode(errors='replace')).hexdigest()}.sparse"


def _note(ledger: int, used: int) -> None:
    os.pwrite(ledger, used.to_bytes(8), 0)
