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
        data = Store(location).read_range("", self.offset, self.size) if self.size else b""
        if len(data) < self.size:
            raise MediaError(Reason.TRUNCATED, "the tar ends inside this member")
        return data


def tar_members(file: IO[bytes], problems: list[str]) -> Iterator[tarfile.TarInfo]:
    """The regular files. Where the archive breaks off, that is noted in `problems`."""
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
                if member.isreg() and not member.name.rpartition("/")[2].startswith("."):
                    yield member
    except (tarfile.TarError, ValueError, OverflowError, MemoryError) as error:
        problems.append(f"not a plain tar from byte {end:,} on: {error}")
        return
    # tarfile takes a damaged header for the end of the archive.
    file.seek(end)
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        problems.append(f"the tar is damaged or cut short at byte {end:,}; samples after that are lost")
