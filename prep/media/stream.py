"""Media inside a tar that can only be read from front to back, as a `tar.gz` is."""

import io
import lzma
import tarfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

from isal import isal_zlib

from prep.errors import MediaError, Reason, UsageError
from prep.media.pieces import pieces
from prep.media.store import Store
from prep.media.tar import LONGEST_MARK, TarMember, following_links, inflater

COMPRESSED_ENDINGS = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_CHUNK = 1 << 20
_DAMAGE: Any = (isal_zlib.IsalError, lzma.LZMAError, tarfile.TarError, ValueError, OverflowError)


class SoughtMember(NamedTuple):
    """A name to look out for in such tars. Listing them while planning would be a second read of them all.

    Its reference has the media root for a location, because which tar holds it is not known.
    """

    name: str
    holds: str  # "videos", "stills" or "either" for an id, and "" when the name has its extension
    url: str | None = None  # where to turn if no tar has it

    @property
    def size(self) -> int:
        return 0


def stream_members(location: str, *, links: bool = False) -> Iterator[tuple[TarMember, Callable[[], bytes]]]:
    """Each file, with a function that reads it until the next one is asked for.

    Raises `MediaError` where the tar breaks off. A gzip's only checksum is at its end, so after `DAMAGED`
    none of the members that came before can be trusted. Links to media come last, with their targets' bytes.
    With `links` they come in their places instead, with the offset 0 and no bytes.
    """
    file: _Forward

    def scan() -> Iterator[tarfile.TarInfo]:
        nonlocal file
        with _as_media_error(), closing(file := _Forward(location)):
            with tarfile.TarFile(fileobj=file, errors="replace") as archive:  # type: ignore[arg-type]
                while info := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]  # or it holds every header
                    if info.size < 0:
                        raise tarfile.ReadError("a member's size is negative")
                    yield info
                    file.member = None
            file.finish()

    for name, info in ((one.name, one) for one in scan()) if links else following_links(scan):
        if info.isreg():
            yield TarMember(info.offset_data, info.size, name), partial(file.content, info)
        elif info.islnk() or info.issym():
            yield TarMember(0, 0, name), bytes


@contextmanager
def _as_media_error() -> Iterator[None]:
    try:
        yield
    except EOFError:
        raise MediaError(Reason.TRUNCATED, "it is cut short") from None
    except UsageError as error:
        raise MediaError(Reason.UNREADABLE, str(error)) from None
    except _DAMAGE as error:
        raise MediaError(Reason.DAMAGED, f"it is damaged: {error}") from None
    except OSError as error:
        if error.strerror is None:  # gzip and bz2 report damage so, and no disk or store does
            raise MediaError(Reason.DAMAGED, f"it is damaged: {error}") from None
        raise MediaError(Reason.UNREADABLE, f"it cannot be read: {error.strerror}") from None


class _Pieces(io.RawIOBase):
    """All the pieces in turn, each with one request."""

    def __init__(self, first: str) -> None:
        self._chunks = (chunk for piece in pieces(first) for chunk in Store(piece).chunks("", _CHUNK))
        self._chunk = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (count := self._chunk.readinto(buffer)):
            self._chunk = io.BytesIO(next(self._chunks, b""))
        return count or self._chunk.readinto(buffer)

    def close(self) -> None:
        self._chunks.close()
        super().close()


class _Forward:
    """The tar's bytes, for `tarfile` to read headers from. Its stream mode copies each byte many times."""

    def __init__(self, location: str) -> None:
        self._stored = stored = io.BufferedReader(_Pieces(location))
        opener = inflater(stored.peek(LONGEST_MARK))
        self._file: Any = opener(stored) if opener else stored
        self._position, self._header = 0, b""
        self.member: bytes | None = None  # what `content` gave, since several links may lead to it

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int) -> None:
        while self._position < offset:
            self.take(min(offset - self._position, _CHUNK))

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _CHUNK:
            raise tarfile.ReadError(f"a header has {size:,} bytes")
        self._header = self.take(size)
        return self._header

    def take(self, size: int) -> bytes:
        data = self._file.read(size)
        if len(data) < size:
            raise EOFError
        self._position += size
        return data

    def content(self, info: tarfile.TarInfo) -> bytes:
        """Taken in steps, because some inflaters copy all that one read asks for."""
        if self.member is None:
            data, parts = io.BytesIO(), cast(Any, info.sparse) if info.issparse() else [(0, info.size)]
            with _as_media_error():
                for offset, size in [*parts, (info.size, 0)]:
                    if not 0 <= offset <= offset + size <= info.size:
                        raise tarfile.ReadError(f"{info.name} has parts beyond its end")
                    while data.tell() < offset:
                        data.write(bytes(min(offset - data.tell(), _CHUNK)))
                    for done in range(0, size, _CHUNK):
                        data.write(self.take(min(size - done, _CHUNK)))
            self.member = data.getvalue()
        return self.member

    def finish(self) -> None:
        if any(self._header):  # tarfile takes a damaged header for the end of the archive
            raise tarfile.ReadError(f"no header is at byte {self._position - len(self._header):,}")
        while self._file.read(_CHUNK):
            pass

    def close(self) -> None:
        self._stored.close()
