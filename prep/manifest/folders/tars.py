"""Tars written by video2dataset and img2dataset: a sample is adjacent members that share a key."""

import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, islice
from typing import IO, NamedTuple

from prep.errors import MediaError, Reason, UsageError
from prep.manifest.cells import Captions, class_code
from prep.manifest.class_names import CLASS_CODE, about_codes, read_class_names
from prep.manifest.entries import (
    MAX_ROW_CHARACTERS,
    ROWS_CHECKED,
    Entry,
    Reader,
    RowError,
    row_too_large,
    split_name,
)
from prep.manifest.evidence import timed_field
from prep.manifest.formats.jsonlines import parse_object
from prep.manifest.layouts import Choice, on_youtube
from prep.media.archives import is_archive
from prep.media.files import (
    MEDIA_SUFFIXES,
    is_folder,
    is_video_name,
    open_stored,
    read_blocks,
    reading,
    standing,
    suffix,
)
from prep.media.listing import Listing
from prep.media.locations import is_http
from prep.media.members import member_path
from prep.media.ref import Member
from prep.media.store import Store
from prep.media.stream import COMPRESSED_ENDINGS, SoughtMember, stream_members
from prep.media.tar import TarMember, following_links, is_compressed, tar_members

_OWN_MEMBER = re.compile(r"\d{9,}_\d{4,}\.tokens\.npy")
_CAPTION_FIELD = re.compile(r"(?!neg|foil|num_|n_|has_)(\w+_)?captions?(_?\d+)?", re.IGNORECASE)

_APART = "a sample's files must follow each other, as `tar --sort=name` puts them"
_TEXTS = frozenset({".txt", ".json", ".cls"})


class _File(NamedTuple):
    name: str
    size: int
    member: Member | None
    read: Callable[[], bytes]
    is_link: bool  # whose content cannot be had


def read_tars(folder: str, names: list[str], choice: Choice) -> Reader:
    """Tars in a folder, or in its subfolders, which are then the splits."""
    layout, wanted = choice.named_layout("tars"), choice.options.split
    splits = {name: name.split("/")[-2] for name in names if "/" in name}
    if wanted is not None:
        names = [name for name in names if split_name(splits.get(name)) == split_name(wanted)] or names
    locations = [f"{folder}/{name}" for name in names]
    refuse_own_shards(locations[0])
    # CLIP_benchmark keeps these two files beside the folders of its splits.
    kind, file = (_near(locations[0], name) for name in ("dataset_type.txt", "classnames.txt"))
    has_lines = bool(kind and b"retrieval" in next(read_blocks(kind), b""))
    file = file if layout.class_names is None else layout.class_names
    entries = partial(_captioned, folder, names, choice, read_class_names(file) if file else {}, has_lines)
    return Reader(layout, entries, partial(_content, locations), bool(splits), typed=True)


def _near(tar: str, name: str) -> str | None:
    for levels in (1, 2):
        with suppress(UsageError, OSError):
            if not is_http(tar) and Store(file := f"{tar.rsplit('/', levels)[0]}/{name}").exists(""):
                return file
    return None


@contextmanager
def _files(location: str, problems: list[str]) -> Iterator[Iterator[_File]]:
    """The visible files of a tar, or of an unpacked one. Where it breaks off, that is noted in `problems`."""
    if not is_archive(location) and is_folder(location):
        read = Store(location).read
        yield (_File(name, 0, None, partial(read, name), False) for name in Listing(location).starting(""))
        return
    with reading(location), open_stored(location) as file:
        if location.lower().endswith(COMPRESSED_ENDINGS) or is_compressed(file):
            yield _streamed_files(location, problems)
        else:
            yield _plain_files(location, file, problems)


def _plain_files(location: str, file: IO[bytes], problems: list[str]) -> Iterator[_File]:
    targets: dict[str, TarMember] | None = None
    for info in tar_members(file, problems, links=True):
        if not info.isreg() and targets is None:
            with open_stored(location) as again:
                found = following_links(lambda: tar_members(again, [], links=True), endings=("",))
                targets = {name: TarMember.of(one) for name, one in found if name != one.name}
        member = TarMember.of(info) if info.isreg() else (targets or {}).get(posixpath.normpath(info.name))
        if member:
            yield _File(info.name, member.size, member, partial(_read_at, file, member), False)
        else:
            yield _File(info.name, 0, None, bytes, is_link=True)


def _read_at(file: IO[bytes], member: TarMember) -> bytes:
    file.seek(member.offset)
    return file.read(member.size)


def _streamed_files(location: str, problems: list[str]) -> Iterator[_File]:
    try:
        for (offset, size, name), read in stream_members(location, links=True):
            if not name.rpartition("/")[2].startswith("."):
                text = read() if suffix(name) in _TEXTS and size <= MAX_ROW_CHARACTERS else b""
                member = SoughtMember(member_path(name) or name, "")
                yield _File(name, size, member, partial(bytes, text), not offset and suffix(name) in _TEXTS)
    except MediaError as error:
        if error.reason is Reason.UNREADABLE:  # its rows would be lost for a cause that can pass
            raise UsageError(f"{location}: {error}") from None
        problems.append(error.message)


def has_captions(location: str) -> bool:
    """Whether a tar starts with samples, and not with media alone."""
    bare = 0
    with _files(location, []) as files:
        for _, members in islice(groupby(files, key=_key), 1000):
            kinds = {suffix(member.name) for member in members}
            if kinds & _TEXTS and kinds & {*MEDIA_SUFFIXES, ".npy"}:
                return True
            if (bare := bare + bool(kinds & MEDIA_SUFFIXES)) == 3:
                break
    return False


def refuse_own_shards(location: str) -> None:
    with _files(location, []) as files:
        for _, members in islice(groupby(files, key=_key), 1):
            _refuse_own_sample(location, list(islice(members, 10_000)))


def _refuse_own_sample(location: str, members: list[_File]) -> None:
    if any(_OWN_MEMBER.fullmatch(member.name) for member in members):
        raise UsageError(
            f"{location} is a shard that prep built, and holds frames, not the media. To copy some of its "
            "dataset's samples, use `prep select`; for another recipe, build again from the original media"
        )


def _content(locations: list[str]) -> Iterator[bytes]:
    """Only the name, size and start of each tar, since reading all of them could take hours."""
    for location in locations:
        if not is_archive(location) and is_folder(location):
            with _files(location, []) as files:
                yield from (
                    ascii(one.name).encode() + one.read() for one in files if suffix(one.name) in _TEXTS
                )
            continue
        with reading(location), open_stored(location) as file:
            yield file.read(2**14) + ascii((location.rpartition("/")[2], file.seek(0, 2))).encode()


def _captioned(
    folder: str, names: list[str], choice: Choice, classes: dict[str, str], has_lines: bool
) -> Iterator[Entry]:
    """An entry for each caption. The first samples show whether the fields that were named are there."""
    layout = choice.named_layout("tars")
    named, is_named = Captions(layout.caption, layout.template), bool(layout.caption or layout.template)
    samples = (entry for name in names for entry in _entries(folder, name, is_named, choice.encoding))
    first = list(islice(samples, ROWS_CHECKED))
    rows = [entry.extra for entry in first if entry.extra is not None]
    named.require_in(rows, f"the JSON in {names[0]}")
    if not classes and (doubt := about_codes(names[0], layout, [row.get("label") for row in rows])):
        raise UsageError(doubt)
    has_text = any(entry.caption or any(map(_CAPTION_FIELD.fullmatch, entry.extra or ())) for entry in first)
    if not (is_named or has_text or choice.options.uncaptioned) and any("label" in row for row in rows):
        raise UsageError(f'{names[0]} has only classes: pass --caption-template "a photo of {{label}}"')
    for entry in chain(first, samples):
        captions, codes = [entry.caption], str((entry.extra or {}).get("label", "")).split()
        if classes and entry.extra and codes and all(map(CLASS_CODE.fullmatch, codes)):
            entry.extra["label"] = ", ".join(filter(None, map(classes.get, map(class_code, codes))))
        if entry.extra is not None and (is_named or entry.caption is None):
            # PE-Video has `human_caption` and `model_caption`.
            fields = [name for name in entry.extra if _CAPTION_FIELD.fullmatch(name)]
            try:
                captions = (named if is_named else Captions(fields)).take(entry.extra)
            except RowError as error:
                entry.error = error
        elif has_lines and isinstance(entry.caption, str):
            captions = list(filter(str.strip, entry.caption.split("\n")))
        is_video = len(captions) > 1 and is_video_name(entry.place)
        if is_video and not layout.whole and (field := timed_field(entry.extra or {}, len(captions))):
            raise UsageError(
                f"{entry.place} has a span in {field!r} for each caption, and samples in tars are not cut: "
                "list the spans in a table, with the tars as its --media-root, or pass --whole"
            )
        yield from (replace(entry, caption=caption) for caption in captions or [None])


def _entries(folder: str, name: str, is_named: bool, encoding: str | None) -> Iterator[Entry]:
    location, split = f"{folder}/{name}", name.rpartition("/")[0].rpartition("/")[2] or None
    problems: list[str] = []
    with _files(location, problems) as files:
        for _, group in groupby(files, key=_key):
            for key, members in _samples(list(group)).items():
                _refuse_own_sample(location, members)
                entry = _entry(location, f"{name}/", key, members, is_named, encoding)
                entry.split = split
                yield entry
        for problem in problems:
            yield Entry(name, name, error=RowError(Reason.TRUNCATED, problem))


def _key(member: _File) -> str:
    folder, slash, name = member.name.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _stem(member: _File) -> str:
    """`a.1.mp4`, `a.1.txt` and `a.1.mp4.txt` all have the stem `a.1`."""
    stem = member.name[: len(member.name) - len(suffix(member.name))]
    return stem.rpartition(".")[0] if suffix(stem) in MEDIA_SUFFIXES else stem


def _samples(group: list[_File]) -> dict[str, list[_File]]:
    """Divide members whose names agree up to the first dot into samples, by their keys.

    WebDataset ends a key at that dot, as in `a.mp4` and `a.en.txt`. Yet ids have dots too, so a longer name
    is a key when both a media file and a caption file have it, as `a.1.mp4` and `a.1.txt` do.
    """
    short, stems = _key(group[0]), list(map(_stem, group))
    kinds = [(stem, suffix(member.name)) for stem, member in zip(stems, group, strict=True)]
    media = {stem for stem, kind in kinds if kind in MEDIA_SUFFIXES}
    keys = {_owner(stem, media) for stem, kind in kinds if kind in _TEXTS} & media
    if not keys or (len(keys) == 1 and short in stems):
        return {short: group}
    samples: dict[str, list[_File]] = {}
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
    location: str, prefix: str, key: str, members: list[_File], is_named: bool, encoding: str | None
) -> Entry:
    members = sorted(members, key=lambda member: _stem(member) != key)  # `a.txt` before `a.url.txt`
    found = [member for member in members if suffix(member.name) in MEDIA_SUFFIXES]
    media = min(found, key=lambda member: standing(member.name), default=None)
    place = prefix + (media.name if media else key)
    path = f"{location}/{media.name}" if media and not media.member else location
    entry = Entry(place, place, path=path, member=media.member if media else None)
    try:
        meta = parse_object(_read(members, ".json", "utf-8") or "{}")
        if isinstance(meta, RowError):
            raise meta
        if isinstance(url := meta.get("url"), str) and url:
            entry.source = url
            if media and is_video_name(media.name) and "://" in url:  # the clips of one video share its URL
                entry.video = on_youtube(url) or url
        if media is None:
            cause = meta.get("error_message") or meta.get("status") or _APART
            raise RowError(Reason.MISSING, f"the sample has no media ({str(cause)[:200]})")
        if link := next(
            (one.name for one in members if one.is_link and (one is media or suffix(one.name) in _TEXTS)),
            None,
        ):
            raise RowError(Reason.UNSUPPORTED, f"{link} is a link: make the tar with -h --hard-dereference")
        if not is_named:
            if len(members) == 1:
                raise RowError(Reason.EMPTY_CAPTION, f"it has no .txt or .json ({_APART})")
            entry.caption = meta.pop("caption", None)
            entry.caption = _read(members, ".txt", encoding or "utf-8") or entry.caption
        if not entry.caption and (code := _read(members, ".cls", "utf-8").strip()):
            meta.setdefault("label", code)
        entry.extra = meta
    except RowError as error:
        entry.error = error
    return entry


def _read(members: list[_File], extension: str, encoding: str) -> str:
    for member in members:
        if suffix(member.name) == extension:
            if member.size > MAX_ROW_CHARACTERS:
                raise row_too_large()
            return member.read().decode(encoding, errors="surrogateescape")
    return ""
