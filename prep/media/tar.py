"""Media inside a plain tar."""

import tarfile
from collections.abc import Iterator
from typing import IO, NamedTuple

from prep.errors import MediaError, Reason
from prep.media.store import Store


class TarMember(NamedTuple):
    offset: int  # of its data
    size: int
    name: str = ""  # plans of version 1 do not have it

    def read(self, location: str) -> bytes:
        data = Store(location).read_range("", self.offset - tarfile.BLOCKSIZE, tarfile.BLOCKSIZE + self.size)
        header, data = data[: tarfile.BLOCKSIZE], data[tarfile.BLOCKSIZE :]
        if len(data) < self.size:
            raise MediaError(Reason.TRUNCATED, "the tar ends inside this member")
        if not self._follows(header):
            raise MediaError(Reason.DAMAGED, "the tar is damaged or has changed where this member starts")
        return data

    def _follows(self, header: bytes) -> bool:
        """A tar has no checksum of the data, so this is all that shows one that was packed again."""
        try:
            found = tarfile.TarInfo.frombuf(header, "ascii", "replace")
        except tarfile.HeaderError:
            return False
        # Any other name is in an earlier block, and each tool shortens it for the header in its own way.
        fits = self.name.isascii() and 0 < len(self.name) <= tarfile.LENGTH_NAME
        return found.size == self.size and (found.name == self.name or not fits)


def tar_members(file: IO[bytes], problems: list[str], *, links: bool = False) -> Iterator[tarfile.TarInfo]:
    """The regular files, and the `links`. Where the archive breaks off, that is noted in `problems`."""
    size = file.seek(0, 2)
    file.seek(0)
    end = 0
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # or it holds every header to the end
                if not member.offset_data <= member.offset_data + member.size <= size:
                    raise tarfile.ReadError(f"{member.name} is cut short")
                end = archive.offset
                is_wanted = member.isreg() or (links and (member.islnk() or member.issym()))
                if is_wanted and not member.name.rpartition("/")[2].startswith("."):
                    yield member
    except (tarfile.TarError, ValueError, OverflowError, MemoryError) as error:
        problems.append(f"not a plain tar from byte {end:,} on: {error}")
        return
    # tarfile takes a damaged header for the end of the archive.
    file.seek(end)
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        problems.append(f"the tar is damaged or cut short at byte {end:,}; samples after that are lost")
