"""Getting a range of a remote file, through failures that pass."""

import errno
import sys
import time
from collections.abc import Callable
from itertools import count
from typing import NamedTuple, TypeVar

_Result = TypeVar("_Result")
_ATTEMPTS = 6
_FIRST_PAUSE = 0.25
_SKIPPED_AT_ONCE = 4 << 20
END = sys.maxsize  # where a range stops that runs to the end of its file


class PassingError(Exception):
    """Another attempt may succeed, after `pause` seconds if the server has said how long to wait."""

    def __init__(self, message: str, pause: float = 0) -> None:
        super().__init__(message)
        self.pause = pause


class Answer(NamedTuple):
    """A server's answer to a request for a range."""

    start: int  # where in the file its bytes begin
    size: int | None  # of the whole file
    read: Callable[[int], bytes]  # up to so many bytes, and none at the answer's end
    close: Callable[[], object]
    etag: str | None = None
    ignores_range: bool = False

    @property
    def version(self) -> str:
        """What changes when the file does, or "" where the server does not say."""
        return f"{self.etag} {self.size}" if self.etag else ""


Request = Callable[[int, int], Answer]


def retrying(attempt: Callable[[], _Result]) -> _Result:
    for failures in count(1):
        try:
            return attempt()
        except PassingError as error:
            if failures >= _ATTEMPTS:
                raise OSError(errno.EIO, f"{error}, in {_ATTEMPTS} attempts") from None
            time.sleep(max(error.pause, _FIRST_PAUSE * 2 ** (failures - 1)))
    raise AssertionError


class Transfer:
    """The bytes from `start` to `stop`. When the connection breaks, it goes on from where it was."""

    def __init__(self, request: Request, start: int = 0, stop: int = END) -> None:
        self._request, self.position, self.stop = request, start, stop
        self.first = retrying(lambda: request(start, stop))
        self._answer: Answer | None = self.first
        self._reached = self.first.start

    def read(self, size: int = END) -> bytes:
        """Fewer bytes come back only at the end of the range or of the file."""
        parts, stop = (
            [],
            min(self.position + size, self.stop, END if self.first.size is None else self.first.size),
        )
        while self.position < stop and (part := retrying(lambda: self._next(stop - self.position))):
            parts.append(part)
            self.position += len(part)
        return b"".join(parts)

    def close(self) -> None:
        if self._answer:
            self._answer.close()
            self._answer = None

    def require_same_file(self, other: Answer) -> None:
        pairs = (other.size, self.first.size), (other.etag, self.first.etag)
        if any(None not in pair and pair[0] != pair[1] for pair in pairs):
            raise OSError(errno.EIO, "it changed on the server while it was being read")

    def _next(self, size: int) -> bytes:
        try:
            if self._answer is None:
                self._answer = self._request(self.position, self.stop)
                self._reached = self._answer.start
                self.require_same_file(self._answer)
            if self._reached > self.position:
                raise OSError(errno.EIO, "the server answered with another range than was asked for")
            while True:
                behind = self.position - self._reached
                data = self._answer.read(min(behind, _SKIPPED_AT_ONCE) or size)
                self._reached += len(data)
                if not data and self.first.size is not None:
                    raise PassingError("the server cut the transfer off")
                if not (data and behind):
                    return data
        except PassingError:
            self.close()
            raise
