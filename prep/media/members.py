"""Looking names up in the archives of a media root. A member's name is compared, and never used as a path."""

import json
import posixpath
import sqlite3
from collections.abc import Iterable, Iterator, KeysView
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from prep.errors import MediaError, Reason, UsageError
from prep.media.archives import Format, format_of, without_ending
from prep.media.files import MEDIA_SUFFIXES, SUFFIXES_OF, standing, suffix
from prep.media.finding import find_archives, folder_of
from prep.media.listing import composed, database
from prep.media.ref import MediaRef
from prep.media.stream import SoughtMember, stream_members


class Namesake(NamedTuple):
    """A member that has the stem of a name which is sought."""

    archive: str
    path: str
    content: Any  # equal for two members only when their bytes are
    media: Any = None


def member_path(name: str) -> str | None:
    """A member's name in one spelling. None when it is not media, or is hidden like macOS's `._a.mp4`."""
    path = posixpath.normpath(name.replace("\\", "/")).lstrip("/")
    return path if suffix(path) in MEDIA_SUFFIXES and not path.startswith(".", path.rfind("/") + 1) else None


def stem_of(name: str, has_extension: bool = True) -> bytes:
    return composed(_written_stem(name, has_extension)).encode(errors="surrogatepass")


def _written_stem(name: str, has_extension: bool = True) -> str:
    name = name.rpartition("/")[2]
    return name.rpartition(".")[0] if has_extension else name


class Archives:
    """False when there are none. Directories are read when the first name is looked up, and only once."""

    def __init__(self, root: str) -> None:
        self._root, self._folder = root, folder_of(root)
        self.problems: dict[str, MediaError] = {}  # by archive
        self._has_streams = False  # among the members

    def __bool__(self) -> bool:
        return bool(self.locations)

    @cached_property
    def locations(self) -> list[str]:
        try:
            return find_archives(self._root)
        except UsageError:
            if self._folder != self._root:
                raise
            return []  # a bucket may let its files be read, and not listed

    @cached_property
    def _formats(self) -> dict[str, Format | None]:
        return {archive: format_of(archive) for archive in self.locations}

    @cached_property
    def streams(self) -> KeysView[str]:
        """Those without a directory."""
        return dict.fromkeys(archive for archive, kind in self._formats.items() if not kind).keys()

    @cached_property
    def _members(self) -> sqlite3.Connection:
        listed = self._rows(archive for archive in self.locations if archive not in self.streams)
        return database("members (stem BLOB, path BLOB, fields TEXT)", listed, "stem")

    def _rows(self, archives: Iterable[str]) -> Iterator[tuple[bytes, bytes, str]]:
        for archive in archives:
            for path, media in self._listed(archive):
                fields = json.dumps([archive, path, *media.stored()])
                yield stem_of(path), path.encode(errors="surrogatepass"), fields

    def find(self, sought: SoughtMember) -> MediaRef | None:
        """The member in a zip or a plain tar. Raises `MediaError` when two could be meant."""
        query, found = "SELECT fields FROM members WHERE stem = ?", []
        for (fields,) in self._members.execute(query, [stem_of(sought.name, not sought.holds)]):
            archive, path, *stored = json.loads(fields)
            media = MediaRef.restore(*stored)
            found.append(Namesake(archive, path, getattr(media.member, "content", media), media))
        chosen = self.choose(sought, found)
        return chosen and chosen.media

    def sorted_members(self, *, streams: bool = True) -> Iterator[tuple[str, str, MediaRef]]:
        """Each medium's archive and path, for a source whose rows are the members. A `tar.gz` is read."""
        if streams and not self._has_streams:
            self._members.executemany("INSERT INTO members VALUES (?, ?, ?)", self._rows(self.streams))
            self._has_streams = True
        for (fields,) in self._members.execute("SELECT fields FROM members ORDER BY path, rowid"):
            archive, path, *stored = json.loads(fields)
            yield self.short_name(archive), path, MediaRef.restore(*stored)

    def choose(self, sought: SoughtMember, namesakes: Iterable[Namesake]) -> Namesake | None:
        """The member that would be taken if the archives were unpacked. Copies of one file count as one."""
        ranked = [(rank, one) for one in namesakes if (rank := self.rank(sought, one.archive, one.path))]
        if len(ranked) < 2:
            return ranked[0][1] if ranked else None
        best = min(rank for rank, _ in ranked)
        first, *others = sorted(
            (one for rank, one in ranked if rank == best),
            key=lambda one: (suffix(one.path) != ".mp4", one[:2]),
        )
        for other in others:
            same_folder = posixpath.dirname(other.path) == posixpath.dirname(first.path)
            if other.content != first.content and (other.path == first.path or not same_folder):
                one, two = (f"{each.path} in {self.short_name(each.archive)}" for each in (first, other))
                raise MediaError(
                    Reason.MALFORMED_ROW,
                    f"{sought.name!r} can be {one} or {two}: give its folder in the row, "
                    "or a --media-root that holds only one",
                )
        return first

    def rank(self, sought: Any, archive: str, path: str) -> tuple[int, bool, bool] | None:
        """How well a member with the right stem fits, the lower the better. None when it does not."""
        extension = suffix(path)
        if extension not in (SUFFIXES_OF[sought.holds] if sought.holds else [suffix(sought.name)]):
            return None
        wanted, inside = (composed(f"/{name}".rpartition("/")[0]) for name in (sought.name, path))
        folders = [place + inside for place in _unpacked_into(composed(self.short_name(archive)))]
        if not any(folder.endswith(wanted) for folder in folders):
            return None
        is_spelled_otherwise = _written_stem(path) != _written_stem(sought.name, not sought.holds)
        return standing(path), wanted not in folders, is_spelled_otherwise

    def absent(self, lacking: str) -> MediaError:
        """Why a name was not found. A broken archive is the likely cause, if there is one."""
        if not self.problems:
            return MediaError(
                Reason.MISSING, f"{lacking} is under {self._root}" + " or in its archives" * bool(self)
            )
        archive, error = min(self.problems.items())
        more = f" ({len(self.problems) - 1:,} more archives cannot be read either)" * (len(self.problems) > 1)
        return MediaError(
            error.reason, f"{lacking} was found, and it may be in {archive}: {error.message}{more}"
        )

    def short_name(self, archive: str) -> str:
        return (
            archive[len(self._folder) + 1 :]
            if archive.startswith(f"{self._folder}/")
            else archive.rpartition("/")[2]
        )

    def _listed(self, archive: str) -> Iterator[tuple[str, MediaRef]]:
        try:
            if kind := self._formats[archive]:
                for name, location, member in kind.members(archive):
                    if path := member_path(name):
                        yield path, MediaRef(location, member)
            else:
                paths = filter(None, (member_path(member.name) for member, _ in stream_members(archive)))
                yield from ((path, MediaRef(self._root, SoughtMember(path, ""))) for path in paths)
        except MediaError as error:
            self.problems[archive] = error
        except OSError as error:
            self.problems[archive] = MediaError(Reason.UNREADABLE, f"it cannot be read: {error.strerror}")


@lru_cache(1024)
def _unpacked_into(archive: str) -> tuple[str, ...]:
    """People unpack an archive into the root, beside itself, or into a folder of its own name."""
    folder, _, name = f"/{archive}".rpartition("/")
    return "", folder, f"{folder}/{without_ending(name)}"
