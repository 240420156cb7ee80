"""Tars written by video2dataset and img2dataset: a sample is adjacent members that share a key."""

import re
import tarfile
from collections.abc import Iterator
from functools import partial
from itertools import groupby, islice
from typing import IO

from prep.errors import Reason, UsageError
from prep.manifest.entries import MAX_ROW_CHARACTERS, Entry, Reader, RowError, row_too_large
from prep.manifest.files import open_stored, reading, suffix
from prep.manifest.formats.jsonlines import parse_object
from prep.manifest.locating import MEDIA_SUFFIXES
from prep.manifest.options import ManifestOptions
from prep.media.tar import TarMember
from prep.values import STILL_SUFFIXES

_OWN_MEMBER = re.compile(r"\d{9,}_\d{4,}\.tokens\.npy")


def read_tars(locations: list[str], options: ManifestOptions) -> Reader:
    refuse_own_shards(locations[0])
    return Reader("tars", partial(_entries, locations, options), partial(_content, locations))


def refuse_own_shards(location: str) -> None:
    with reading(location), open_stored(location) as file:
        for _, members in islice(groupby(_members(file, []), key=_key), 1):
            _refuse_own_sample(location, list(islice(members, 10_000)))


def _refuse_own_sample(location: str, members: list[tarfile.TarInfo]) -> None:
    if any(_OWN_MEMBER.fullmatch(member.name) for member in members):
        raise UsageError(
            f"{location} is a shard that prep built, and holds frames, not the media. To copy some of its "
            "dataset's samples, use `prep select`; for another recipe, build again from the original media"
        )


def _content(locations: list[str]) -> Iterator[bytes]:
    """Only the name, size and start of each tar, since reading all of them could take hours."""
    for location in locations:
        with reading(location), open_stored(location) as file:
            yield file.read(2**14) + ascii((location.rpartition("/")[2], file.seek(0, 2))).encode()


def _entries(locations: list[str], options: ManifestOptions) -> Iterator[Entry]:
    for location in locations:
        name = location.rpartition("/")[2]
        with reading(location), open_stored(location) as file:
            problems: list[str] = []
            for _, group in groupby(_members(file, problems), key=_key):
                for key, members in _samples(list(group)).items():
                    _refuse_own_sample(location, members)
                    yield _entry(location, key, file, members, options)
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


def _stem(member: tarfile.TarInfo) -> str:
    """`a.1.mp4`, `a.1.txt` and `a.1.mp4.txt` all have the stem `a.1`."""
    stem = member.name[: len(member.name) - len(suffix(member.name))]
    return stem.rpartition(".")[0] if suffix(stem) in MEDIA_SUFFIXES else stem


def _samples(group: list[tarfile.TarInfo]) -> dict[str, list[tarfile.TarInfo]]:
    """Divide members whose names agree up to the first dot into samples, by their keys.

    WebDataset ends a key at that dot, as in `a.mp4` and `a.en.txt`. Yet ids have dots too, so a longer name
    is a key when both a media file and a caption file have it, as `a.1.mp4` and `a.1.txt` do.
    """
    short, stems = _key(group[0]), list(map(_stem, group))
    kinds = [(stem, suffix(member.name)) for stem, member in zip(stems, group, strict=True)]
    media = {stem for stem, kind in kinds if kind in MEDIA_SUFFIXES}
    keys = {_owner(stem, media) for stem, kind in kinds if kind in (".txt", ".json")} & media
    if not keys or (len(keys) == 1 and short in stems):
        return {short: group}
    samples: dict[str, list[tarfile.TarInfo]] = {}
    for stem, member in zip(stems, group, strict=True):
        samples.setdefault(_owner(stem, keys), []).append(member)
    return samples


def _owner(stem: str, keys: set[str]) -> str:
    """The longest key that the stem starts with, up to a dot. Without one it is its own key."""
    key = stem
    while key and key not in keys:
        key = key.rpartition(".")[0]
    return key or stem


def _entry(
    location: str, key: str, file: IO[bytes], members: list[tarfile.TarInfo], options: ManifestOptions
) -> Entry:
    found = [member for member in members if suffix(member.name) in MEDIA_SUFFIXES]
    media = min(found, key=lambda member: suffix(member.name) in STILL_SUFFIXES, default=None)
    place = f"{location.rpartition('/')[2]}/{media.name if media else key}"
    member = TarMember(media.offset_data, media.size, media.name) if media else None
    entry = Entry(place, place, path=location, member=member)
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
