"""Writing to a repository of the hub, which takes only 128 commits in an hour."""

import errno
import io
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete

from prep.media.disk import read_at
from prep.media.remote.transfer import Answer

_EVERY = 60.0
_MOST_FILES = 100  # the hub advises no more for one commit
_MOST_BYTES = 5 << 30
_SMALL = 1 << 20


class Commits:
    """Within `batch`, writes wait on the local disk, where this process can read them, and go up together.

    A commit has all the writes so far, so the repository never shows one without those that came before it.
    """

    def __init__(
        self, commit: Callable[[Callable[[], list[Any]]], None], changed: Callable[[], None]
    ) -> None:
        self._send, self._changed = commit, changed
        self._waiting: dict[str, io.BufferedReader | None] = {}  # None is a file to remove
        self._lock = threading.RLock()
        self._due = 0.0
        self.batching = 0

    @contextmanager
    def batch(self) -> Iterator[None]:
        self._changed()
        with self._lock:
            self.batching, self._due = self.batching + 1, time.monotonic() + _EVERY
        try:
            yield
        except BaseException:
            with suppress(OSError):  # the first failure is the one to report
                self._end_batch()
            raise
        self._end_batch()

    def add(self, path: str, file: IO[bytes]) -> None:
        """The file must be flushed. The caller may close it at once."""
        with self._lock:
            self._drop(path)
            self._waiting[path] = open(os.dup(file.fileno()), "rb")  # noqa: SIM115
            self._commit_if_due()

    def remove(self, path: str, is_committed: Callable[[], bool]) -> None:
        with self._lock:
            self._drop(path)
            if is_committed():  # the hub refuses a commit that removes a file which it does not have
                self._waiting[path] = None
                self._commit_if_due()

    def sizes(self) -> dict[str, int | None]:
        """Of the files that wait, with None for those to remove."""
        with self._lock:
            return {
                path: os.fstat(file.fileno()).st_size if file else None
                for path, file in self._waiting.items()
            }

    def read(self, path: str, start: int) -> Answer | None:
        """None when no write of this file waits."""
        if path not in self._waiting:  # other reads need not wait for a commit that is under way
            return None
        with self._lock:
            if path not in self._waiting:
                return None
            if not (file := self._waiting[path]):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
            descriptor, at = os.dup(file.fileno()), start

        def read(size: int) -> bytes:
            nonlocal at
            with self._lock:
                data = read_at(descriptor, size, at)
            at += len(data)
            return data

        return Answer(start, os.fstat(descriptor).st_size, read, lambda: os.close(descriptor))

    def _end_batch(self) -> None:
        with self._lock:
            self.batching -= 1
            self._commit()

    def _commit_if_due(self) -> None:
        sizes = self.sizes().values()
        is_full = len(sizes) >= _MOST_FILES or sum(size or 0 for size in sizes) >= _MOST_BYTES
        if not self.batching or is_full or time.monotonic() >= self._due:
            self._commit()

    def _commit(self) -> None:
        if not self._waiting:
            return
        try:
            self._send(self._operations)
        except BaseException:
            if not self.batching:  # within a batch they stay, or a later write would go up without them
                self._clear()
            raise
        self._clear()

    def _operations(self) -> list[Any]:
        """The library changes them, so each attempt needs its own."""
        operations: list[Any] = []
        for path, file in self._waiting.items():
            if not file:
                operations.append(CommitOperationDelete(path, False))
                continue
            file.seek(0)
            # Equal files, which are small ones, are all sent from one of them by several threads at once.
            is_small = os.fstat(file.fileno()).st_size <= _SMALL
            operations.append(CommitOperationAdd(path, file.read() if is_small else file))
        return operations

    def _clear(self) -> None:
        self._changed()
        for path in list(self._waiting):
            self._drop(path)
        self._due = time.monotonic() + _EVERY

    def _drop(self, path: str) -> None:
        if file := self._waiting.pop(path, None):
            file.close()
