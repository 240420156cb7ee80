"""Telling archives and their formats by their names."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol, cast

from prep.media.locations import is_http
from prep.media.pieces import split_piece
from prep.media.ref import CONTAINERS, Member
from prep.media.stream import COMPRESSED_ENDINGS


class Format(Protocol):
    """The static methods that make one of the `CONTAINERS` an archive format with a directory.

    Its members may also have a `content`, which is equal for copies of one file.
    """

    def endings(self) -> tuple[str, ...]: ...

    def can_list(self, location: str) -> bool:
        """Asked of a file with one of these endings, and of a piece such as `Set_partaa`, which has none."""

    def members(self, location: str) -> Iterator[tuple[str, str, Member]]:
        """Each name, with the file to read it from and its place there. Raises `MediaError` at damage."""


_FORMATS = [cast(Format, kind) for kind in CONTAINERS.values() if hasattr(kind, "members")]
_ENDINGS = (*COMPRESSED_ENDINGS, *(ending for kind in _FORMATS for ending in kind.endings()))
_ANY_ENDING = "|".join(map(re.escape, _ENDINGS))
_HINT = re.compile(f"part|{_ANY_ENDING}", re.IGNORECASE)
_TAIL = re.compile(rf"(?:{_ANY_ENDING})\b.*|[._-]part[._-]?[a-z]{{2}}$", re.IGNORECASE)


def is_archive(location: str) -> bool:
    if not _HINT.search(location):  # this runs on each name in folders of a million files
        return False
    if piece := split_piece(location):
        return piece[1].isdigit() or piece[1].startswith("a")  # and not `set.zip.sh`
    return _name(location).endswith(_ENDINGS)


def format_of(archive: str) -> Format | None:
    """None for a tar that is read from front to back, and for a file that cannot be read at all."""
    endings = re.findall(_ANY_ENDING, _name(archive))
    with suppress(OSError):
        for kind in _FORMATS:
            if (not endings or endings[-1] in kind.endings()) and kind.can_list(archive):
                return kind
    return None


def without_ending(archive: str) -> str:
    return _TAIL.sub("", archive)


def _name(location: str) -> str:
    return (location.partition("?")[0] if is_http(location) else location).rpartition("/")[2].lower()
