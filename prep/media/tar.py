"""Media inside a plain tar, and what all tars have in common."""

import bz2
import lzma
import posixpath
import re
import tarfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

from isal import igzip

from prep.errors import MediaError, Reason
from prep.media.locations import is_url
from prep.media.store import Store
from prep.values import STILL_SUFFIXES, VIDEO_SUFFIXES

_INFLATERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": igzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
}
LONGEST_MARK = 10
_BLOCK = tarfile.BLOCKSIZE
_DAMAGE = (tarfile.TarError, ValueError, OverflowError, IndexError)
_MEDIA = (*STILL_SUFFIXES, *VIDEO_SUFFIXES)
_LONGEST_CHAIN = 8  # of links to links


class TarMember(NamedTuple):
    offset: int  # of its data, or of the block after its first header if it is sparse
    size: int
    name: str = ""  # plans of version 1 do not have it

    @staticmethod
    def endings() -> tuple[str, ...]:
        return (".tar",)

    @staticmethod
    def can_list(location: str) -> bool:
        """The headers of a remote tar would cost a request each."""
        if is_url(location) or not location.lower().endswith(".tar"):
            return False
        with open(location, "rb") as file:
            return not is_compressed(file)

    @staticmethod
    def members(location: str) -> Iterator[tuple[str, str, "TarMember"]]:
        problems: list[str] = []
        with open(location, "rb") as file:
            for name, info in following_links(lambda: tar_members(file, problems, links=True)):
                yield name, location, TarMember.of(info)
        if problems:
            raise MediaError(Reason.TRUNCATED, problems[0])

    @classmethod
    def of(cls, info: tarfile.TarInfo) -> "TarMember":
        return cls(info.offset + _BLOCK if info.issparse() else info.offset_data, info.size, info.name)

    def read(self, location: str) -> bytes:
        data = Store(location).read_range("", self.offset - _BLOCK, _BLOCK + self.size)
        if self._follows(data[:_BLOCK]):
            if len(data) == _BLOCK + self.size:
                return data[_BLOCK:]
        else:
            with Store(location).open("") as file, suppress(*_DAMAGE):
                file.seek(self.offset - _BLOCK)
                archive = tarfile.TarFile(fileobj=file)
                if (
                    (info := archive.next())
                    and self.of(info) == self
                    and (sparse := archive.extractfile(info))
                ):
                    return sparse.read()
        if len(data) < _BLOCK + self.size:
            raise MediaError(Reason.TRUNCATED, "the tar ends inside this member")
        raise MediaError(Reason.DAMAGED, "the tar is damaged or has changed where this member starts")

    def _follows(self, header: bytes) -> bool:
        """A tar has no checksum of the data, so this is all that shows one that was packed again."""
        try:
            found = tarfile.TarInfo.frombuf(header, "ascii", "replace")
        except tarfile.HeaderError:
            return False
        # Any other name is in an earlier block, and each tool shortens it for the header in its own way.
        fits = self.name.isascii() and 0 < len(self.name) <= tarfile.LENGTH_NAME
        is_plain = found.isreg() and found.type != tarfile.GNUTYPE_SPARSE
        return is_plain and found.size == self.size and (found.name == self.name or not fits)


def is_compressed(file: IO[bytes]) -> bool:
    """Tars are also published compressed under a name that ends in `.tar`."""
    return inflater(file.read(LONGEST_MARK)) is not None


def inflater(start: bytes) -> Callable[[IO[bytes]], Any] | None:
    return next((opener for mark, opener in _INFLATERS.items() if re.match(mark, start)), None)


def following_links(
    scan: Callable[[], Iterable[tarfile.TarInfo]], endings: tuple[str, ...] = _MEDIA
) -> Iterator[tuple[str, tarfile.TarInfo]]:
    """Each regular file under its own name, and then under those of its links that have these endings.

    Only a tar that has such links is scanned a second time.
    """
    targets: dict[str, str] = {}
    for info in scan():
        if info.isreg():
            yield info.name, info
        elif info.islnk() or info.issym():
            folder = posixpath.dirname(info.name) if info.issym() else ""
            targets[posixpath.normpath(info.name)] = posixpath.normpath(posixpath.join(folder, info.linkname))
    links = defaultdict(list)
    for link, target in targets.items():
        if link.lower().endswith(endings):
            for _ in range(_LONGEST_CHAIN):
                target = targets.get(target, target)
            links[target].append(link)
    for info in scan() if links else ():
        if info.isreg():
            yield from ((link, info) for link in links.get(posixpath.normpath(info.name), ()))


def tar_members(file: IO[bytes], problems: list[str], *, links: bool = False) -> Iterator[tarfile.TarInfo]:
    """The regular files, and the `links`. Where the archive breaks off, that is noted in `problems`."""
    size = file.seek(0, 2)
    file.seek(0)
    end = 0
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # or it holds every header to the end
                stored = sum(length for _, length in member.sparse) if member.issparse() else member.size  # type: ignore
                if not 0 <= stored <= size - member.offset_data:
                    raise tarfile.ReadError(f"{member.name} is cut short")
                end = archive.offset
                is_wanted = member.isreg() or (links and (member.islnk() or member.issym()))
                if is_wanted and not member.name.rpartition("/")[2].startswith("."):
                    yield member
    except (*_DAMAGE, MemoryError) as error:
        problems.append(f"not a plain tar from byte {end:,} on: {error}")
        return
    # tarfile takes a damaged header for the end of the archive.
    file.seek(end)
    if file.read(_BLOCK) != bytes(_BLOCK):
        problems.append(f"the tar is damaged or cut short at byte {end:,}; samples after that are lost")
