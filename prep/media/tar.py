"""Media inside a plain tar."""

from typing import NamedTuple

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
