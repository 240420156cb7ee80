"""What a planning notes of each row, by which an append or a retry knows it again."""

import hashlib
import posixpath
import re
from collections.abc import Collection, Iterator
from itertools import compress
from operator import attrgetter, itemgetter
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from prep.builder.plan.upgrade import SEEN
from prep.manifest.entries import Entry
from prep.manifest.manifest import Manifest
from prep.manifest.rows import Record, Rejection
from prep.media.finding import without_query
from prep.media.frame_folder import FrameFolder
from prep.media.identity import file_stamp, stamp_of
from prep.media.members import Archives
from prep.media.parquet import ParquetCell
from prep.media.ref import GivenBytes, MediaRef
from prep.media.store import Store

Row = Record | Rejection
UNKNOWN = -1  # a stamp that equals none
_PACK = msgspec.msgpack.Encoder().encode


def named(manifest: Manifest) -> Iterator[tuple[list[Any], list[int]]]:
    """Batches of rows, each with a name that stays when it moves in the file, or its media arrives."""
    for rows, entries in manifest.batches():
        yield rows, list(map(_name, _identities(rows, entries)))


def with_all_names(manifest: Manifest, roots: Collection[str]) -> Iterator[tuple[Any, int, list[int]]]:
    """Each row with its name, and with all that it may have had: in a release, or in an archive elsewhere."""
    for rows, entries in manifest.batches():
        for row, entry, own in zip(rows, entries, _identities(rows, entries), strict=True):
            tar = None if isinstance(entry.member, ParquetCell) else own[1]
            before = filter(None, (as_under(root, manifest.media_root, tar) for root in roots if tar))
            forms = [own, *((own[0], old, *own[2:]) for old in before)]
            yield row, _name(own), [name(form) for form in forms for name in (_released_name, _name)]


def as_under(root: str, now: str, location: str) -> str | None:
    """Where a file under the media root `now` would have been under `root`. None if it is not."""
    old, new = root.split("/"), now.split("/")
    while min(len(old), len(new)) > 1 and old[-1] == new[-1] and re.search(r"[*?\[{]", new[-1]):
        del old[-1], new[-1]  # the pattern of a glob
    folder = "/".join(new)
    return "/".join(old) + location[len(folder) :] if f"{location}/".startswith(f"{folder}/") else None


def _identities(rows: list[Any], entries: list[Entry]) -> list[tuple[Any, ...]]:
    """A clip that is cut already keeps the times that it had while its file was missing."""
    identities = []
    for row, entry in zip(rows, entries, strict=True):
        start, end, caption = entry.start, entry.end, entry.caption
        if type(row) is Record and not row.start is row.end is None:
            start, end = row.start, row.end
        caption = caption.strip() if type(caption) is str else caption
        identities.append((entry.source, entry.member and _container(entry), start, end, caption))
    return identities


def _container(entry: Entry) -> str | None:
    """A Parquet file's folder and its signature may change."""
    is_cell = isinstance(entry.member, ParquetCell)
    return posixpath.basename(without_query(entry.path or "")) if is_cell else entry.path


def _name(identity: tuple[Any, ...]) -> int:
    try:
        return xxh3_64_intdigest(_PACK(identity))
    except (UnicodeError, OverflowError, RecursionError, TypeError):
        return _released_name(identity)


def _released_name(identity: tuple[Any, ...]) -> int:
    """It takes any value, and ten times as long."""
    return int.from_bytes(hashlib.blake2b(ascii(identity).encode(), digest_size=8).digest()) or 1


class Digests:
    def __init__(self) -> None:
        self._versions: dict[str, str] = {}

    def seen(self, rows: list[Any], names: list[int]) -> bytes:
        """Their notes, as `SEEN`."""
        notes, usable = np.zeros(len(rows), SEEN), [type(row) is Record for row in rows]
        notes["row"], notes["name"], at = list(map(itemgetter(0), rows)), names, np.array(usable, bool)
        notes["text"][at], notes["place"][at] = self._columns(list(compress(rows, usable)))
        return notes.tobytes()

    def of(self, record: Record) -> tuple[int, int]:
        """Its `text` and its `place`."""
        (text,), (place,) = self._columns([record])
        return text, place

    def _columns(self, records: list[Record]) -> tuple[list[int], list[int]]:
        texts = [f"{one.start or '0.0'!s} {one.end!s} {one.caption}".encode() for one in records]
        places = [
            self._of_member(media) if media.member else xxh3_64_intdigest(media.location.encode())
            for media in map(attrgetter("media"), records)
        ]
        return list(map(xxh3_64_intdigest, texts)), places

    def _of_member(self, media: MediaRef) -> int:
        """It changes with the container, or is 0 if none can tell."""
        location, member = media
        if isinstance(member, GivenBytes):  # the location of those is a digest
            return xxh3_64_intdigest(location.encode())
        if isinstance(member, FrameFolder):  # to tell would take a look at every frame
            return 0
        if location not in self._versions:
            files = Archives(location).streams if media.is_streamed else [location]
            stamps = [stamp_now(MediaRef(file), container=True) for file in files]
            self._versions[location] = "" if {None, UNKNOWN} & {*stamps} else str(stamps)
        version = self._versions[location]
        return xxh3_64_intdigest(ascii((version, *media.stored())).encode()) if version else 0


def stamp_now(media: MediaRef, container: bool = False) -> int | None:
    """The stamp that a worker would give it now, or None when it is gone."""
    if media.member or (media.needs_download and not container):
        return 0
    if not media.is_remote:
        return file_stamp(media.location)
    try:
        return stamp_of(Store(media.location).version("")) or UNKNOWN
    except FileNotFoundError:
        return None
    except OSError:
        return UNKNOWN
