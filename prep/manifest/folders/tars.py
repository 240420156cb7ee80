"""Tars written by video2dataset and img2dataset: a sample is adjacent members that share a key."""

import tarfile
from collections.abc import Iterator
from functools import partial
from itertools import groupby, islice
from typing import IO

from prep.errors import Reason
from prep.manifest.entries import MAX_ROW_CHARACTERS, Entry, Reader, RowError, row_too_large
from prep.manifest.files import open_stored, reading, suffix
from prep.manifest.formats.jsonlines import parse_object
from prep.manifest.locating import MEDIA_SUFFIXES
from prep.manifest.options import ManifestOptions
from prep.media.tar import TarMember
from prep.values import STILL_SUFFIXES


def read_tars(locations: list[str], options: ManifestOptions) -> Reader:
    entries = partial(_entries, locations, options)
    first = next((entry for entry in islice(entries(), 1000) if entry.member), None)
    stills = first is not None and suffix(first.place) in STILL_SUFFIXES
    return Reader("tars", entries, partial(_content, locations), stills=stills)


def _content(locations: list[str]) -> Iterator[bytes]:
    """Names, sizes and the start of each tar stand for terabytes that would take hours to read."""
    for location in locations:
        with reading(location), open_stored(location) as file:
            yield file.read(2**14) + ascii((location.rpartition("/")[2], file.seek(0, 2))).encode()


def _entries(locations: list[str], options: ManifestOptions) -> Iterator[Entry]:
    for location in locations:
        name = location.rpartition("/")[2]
        with reading(location), open_stored(location) as file:
            problems: list[str] = []
            for _, members in groupby(_members(file, problems), key=_key):
                yield _entry(location, name, file, list(members), options)
            for problem in problems:
                yield Entry(name, name, error=RowError(Reason.TRUNCATED, problem))


def _members(file: IO[bytes], problems: list[str]) -> Iterator[tarfile.TarInfo]:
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


def _key(member: tarfile.TarInfo) -> str:
    folder, slash, name = member.name.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _entry(
    location: str, name: str, file: IO[bytes], members: list[tarfile.TarInfo], options: ManifestOptions
) -> Entry:
    found = [member for member in members if suffix(member.name) in MEDIA_SUFFIXES]
    media = min(found, key=lambda member: suffix(member.name) in STILL_SUFFIXES, default=None)
    place = f"{name}/{media.name if media else _key(members[0])}"
    entry = Entry(
        place,
        place,
        path=location,
        member=TarMember(media.offset_data, media.size, media.name) if media else None,
    )
    try:
        meta = parse_object(_read(file, members, ".json", "utf-8") or "{}")
        if isinstance(meta, RowError):
            raise meta
        # The clips of one video share its URL, which keeps them on one side of a split.
        if isinstance(meta.get("url"), str) and meta["url"]:
            entry.source = meta["url"]
        if media is None:
            cause = meta.get("error_message") or meta.get("status") or "no cause is recorded"
            raise RowError(Reason.MISSING, f"the sample has no media ({str(cause)[:200]})")
        entry.caption = meta.pop(options.caption_column or "caption", None)
        if not options.caption_column:
            entry.caption = _read(file, members, ".txt", options.encoding or "utf-8") or entry.caption
        entry.extra = meta
    except RowError as error:
        entry.error = error
    return entry


def _read(file: IO[bytes], members: list[tarfile.TarInfo], extension: str, encoding: str) -> str:
    for member in members:
        if suffix(member.name) == extension:
            if member.size > MAX_ROW_CHARACTERS:
                raise row_too_large()
            file.seek(member.offset_data)
            return file.read(member.size).decode(encoding, errors="surrogateescape")
    return ""
