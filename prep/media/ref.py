"""Where a row's bytes are: a file, a URL, or a member of a container at either."""

import filecmp
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple, Protocol, cast

from prep.errors import MediaError, Reason, UsageError
from prep.media.frame_folder import FrameFolder
from prep.media.locations import absolute, is_url, is_web
from prep.media.parquet import ParquetCell
from prep.media.store import Store
from prep.media.stream import SoughtMember
from prep.media.tar import TarMember
from prep.media.zip import ZipMember


class Member(Protocol):
    """A place inside a container. It is a `NamedTuple` of JSON values, since a plan stores its fields.

    One that can be reached directly has `read(location)`, which a worker calls. The bytes of the others are
    fetched by the driver, and travel with the task.
    """

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    def __iter__(self) -> Iterator[Any]: ...


class GivenBytes(NamedTuple):
    """Media that a program handed over. Its location is a digest, so another run knows it again."""

    size: int
    name: str


# Stored plans hold these names, so a name is never changed or reused.
CONTAINERS: dict[str, Any] = {
    "tar": TarMember,
    "zip": ZipMember,
    "sought": SoughtMember,
    "parquet": ParquetCell,
    "given": GivenBytes,
    "frames": FrameFolder,
}
_CONTAINER_NAMES = {kind: name for name, kind in CONTAINERS.items()}


class MediaRef(NamedTuple):
    """Two rows name the same media when their references are equal."""

    location: str  # an absolute path or a URL
    member: Member | None = None

    def __str__(self) -> str:
        if isinstance(self.member, SoughtMember):
            return self.member.name
        return f"{self.member.name or 'a member'} in {self.location}" if self.member else self.location

    @property
    def name(self) -> str:
        """What its extension can be read from."""
        if self.member:
            return self.member.name
        return self.location.partition("?")[0] if self.is_remote else self.location

    @property
    def is_remote(self) -> bool:
        return is_url(self.location)

    @property
    def needs_download(self) -> bool:
        """A container is named by the user, and not by a row, so it is read without `--download`."""
        return not self.member and is_web(self.location)

    @property
    def is_direct(self) -> bool:
        """Whether any process can `open` it."""
        return self.member is None or hasattr(self.member, "read")

    @property
    def is_streamed(self) -> bool:
        """Whether it is found only by reading archives from front to back."""
        return isinstance(self.member, SoughtMember)

    def exists(self) -> bool:
        if self.member:
            return True
        return Store(self.location).exists("") if self.is_remote else os.path.exists(self.location)

    def known_size(self) -> int:
        """Its size in bytes, or 0 where finding that out would take a request."""
        try:
            return self.member.size if self.member else os.path.getsize(self.location)
        except (OSError, ValueError):
            return 0

    def differs_from(self, other: "MediaRef") -> bool:
        """Whether both are local files, and their contents are not the same."""
        try:
            return not filecmp.cmp(self.location, other.location, shallow=False)
        except OSError:
            return False

    @contextmanager
    def open(self) -> Iterator[str | bytes | IO[bytes]]:
        """A local path, the bytes, or a file that can seek. Raises `MediaError` when there is none."""
        try:
            media: str | bytes | IO[bytes] = self.location
            if self.member:
                media = cast(Any, self.member).read(self.location)
            elif self.is_remote:
                media = Store(self.location).fetch("")
        except FileNotFoundError:
            raise MediaError(Reason.MISSING, "no such file") from None
        except OSError as error:
            raise MediaError(Reason.UNREADABLE, f"cannot be read: {error.strerror}") from None
        except UsageError as error:
            raise MediaError(Reason.UNREADABLE, str(error)) from None
        if isinstance(media, str | bytes):
            yield media
        else:
            with media:
                yield media

    def stored(self) -> tuple[str, list[Any] | None]:
        """The two JSON values that stand for it in a plan."""
        return self.location, [_CONTAINER_NAMES[type(self.member)], *self.member] if self.member else None

    @classmethod
    def restore(cls, location: str, member: list[Any] | None) -> "MediaRef":
        return cls(location, CONTAINERS[member[0]](*member[1:]) if member else None)


def resolve(source: str, root: str) -> str:
    """One spelling for all the ways that a manifest with this media root can name a file."""
    name = source.replace("\\", "/")
    if name.startswith("file://"):
        return absolute(name)
    if is_url(name):
        return name
    scheme, mark, folder = ("", "", "") if name.startswith("/") else root.rpartition("://")
    return scheme + mark + posixpath.normpath(posixpath.join(folder, name))
