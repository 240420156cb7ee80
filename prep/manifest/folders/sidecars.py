"""Which files of a folder or an archive belong together: a medium, and the texts that are named after it."""

import io
import json
import posixpath
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from itertools import chain, groupby, islice
from operator import attrgetter
from typing import IO, NamedTuple

from prep.errors import MediaError, Reason, UsageError
from prep.manifest.entries import RowError
from prep.manifest.locating import MediaRoot
from prep.media.archives import is_archive
from prep.media.files import MEDIA_SUFFIXES, is_folder, open_stored, reading, standing, suffix
from prep.media.frame_folder import series_of
from prep.media.listing import database
from prep.media.members import member_path
from prep.media.ref import MediaRef
from prep.media.stream import COMPRESSED_ENDINGS, SoughtMember, stream_members
from prep.media.tar import TarMember, following_links, is_compressed, tar_members
from prep.media.zip import ZipMember

CAPTIONS, SUBTITLES, NOTES = (".txt", ".caption"), (".vtt", ".srt"), (".json", ".cls")
TEXTS = frozenset([*CAPTIONS, *SUBTITLES, *NOTES])
_MOST_BYTES = 2**26  # of one such text
# Beside a caption, a file of any other kind is taken for its media, and is rejected if nothing decodes it.
_NO_MEDIA = re.compile(r"|\.([ct]sv|jsonl|md|rst|pdf|html?|xml|ya?ml|toml|np[yz]|pt|py|in|zip|tar|gz)")
_NONE = 4  # the rank of what is no medium
_OWN_MEMBER = re.compile(r"\d{9,}_\d{4,}\.tokens\.npy")


@dataclass(slots=True)
class File:
    name: str
    media: MediaRef | None  # None for a link that cannot be followed
    read: Callable[[], bytes | None]  # a text's bytes, or None when they are over the limit
    kind: str = field(init=False)
    stem: str = field(init=False)  # `a.1.mp4`, `a.1.txt` and `a.1.mp4.txt` all have `a.1`
    rank: int = field(init=False)

    def __post_init__(self) -> None:
        self.kind = suffix(self.name)
        self.rank, stem = _rank(self.kind), self.name[: len(self.name) - len(self.kind)]
        self.stem = stem.rpartition(".")[0] if suffix(stem) in MEDIA_SUFFIXES else stem

    def require(self) -> MediaRef:
        if not self.media:
            cause = f"{self.name} is a link: make the tar with -h --hard-dereference"
            raise RowError(Reason.UNSUPPORTED, cause)
        return self.media

    def text(self, encoding: str | None) -> str:
        with reading(self.require().location):
            if (data := self.read()) is None:
                raise RowError(Reason.TOO_LARGE, f"{self.name} is over the limit of {_MOST_BYTES:,} bytes")
            text = io.TextIOWrapper(io.BytesIO(data), encoding or "utf-8", errors="surrogateescape").read()
        return text.removeprefix("\ufeff")


class Sample(NamedTuple):
    name: str  # of its medium, or else its key
    media: File | None
    texts: list[File]  # the plainest name first, so `a.txt` comes before `a.url.txt`
    has_series: bool = False  # its medium is one of several such as `a.1.jpg` and `a.2.jpg`

    def having(self, kinds: Collection[str]) -> list[File]:
        return [file for kind in kinds for file in self.texts if file.kind == kind]


def loose_files(root: MediaRoot) -> Iterator[File]:
    held: dict[str, list[str]] = {}  # by key, since a folder `a.out` lies between `a.mp4` and `a.txt`
    for path in chain(root.listing.starting(""), [""]):
        while held and not path.startswith(f"{next(reversed(held))}."):
            yield from (loose_file(one, root.join(one)) for one in held.popitem()[1])
        held.setdefault(_key(path), []).append(path)


def loose_file(name: str, location: str) -> File:
    def read() -> bytes | None:
        with open_stored(location) as file:
            data = file.read(2**16)
            data += file.read(_MOST_BYTES) if len(data) == 2**16 else b""
        return data if len(data) <= _MOST_BYTES else None

    return File(name, MediaRef(location), read)


def _packed(name: str, media: MediaRef | None, size: int, read: Callable[[], bytes]) -> File:
    """A text is read at once, since the archive moves on."""
    data = read() if suffix(name) in TEXTS and size <= _MOST_BYTES else None
    return File(name, media, lambda: data)


def is_unpacked(location: str) -> bool:
    return not is_archive(location) and is_folder(location)


def has_captions(location: str, kinds: Collection[str] = TEXTS) -> bool:
    """Whether an archive starts with samples, and not with media alone."""
    first = islice(samples(files_in(location, []), is_exact=False), 1000)
    media = (one for one in first if suffix(one.name) in MEDIA_SUFFIXES)
    return any(one.having(kinds) for one in islice(media, 3))


def files_in(location: str, problems: list[str]) -> Iterator[File]:
    """The visible files of an archive, or of an unpacked one. Where it breaks off goes into `problems`."""
    try:
        if is_unpacked(location):
            yield from loose_files(MediaRoot(location))
        elif suffix(location) == ".zip":
            yield from _zipped_files(location)
        else:
            with reading(location), open_stored(location) as file:
                is_stream = location.lower().endswith(COMPRESSED_ENDINGS) or is_compressed(file)
                yield from _streamed_files(location) if is_stream else _plain_files(location, file, problems)
    except MediaError as error:
        if error.reason is Reason.UNREADABLE:  # its rows would be lost for a cause that can pass
            raise UsageError(f"{location}: {error}") from None
        problems.append(error.message)


def _zipped_files(location: str) -> Iterator[File]:
    """A zip has them in any order, and may have millions."""
    found = ([ascii(_key(one[0])), json.dumps(one)] for one in ZipMember.members(location))
    stored = database("files (key, fields)", found, "key")
    for (fields,) in stored.execute("SELECT fields FROM files ORDER BY key"):
        name, piece, place = json.loads(fields)
        member = ZipMember(*place)
        read = partial(member.read, piece) if member.size <= _MOST_BYTES else lambda: None
        yield File(name, MediaRef(piece, member), read)


def _plain_files(location: str, file: IO[bytes], problems: list[str]) -> Iterator[File]:
    @cache
    def targets() -> dict[str, TarMember]:
        with open_stored(location) as again:
            found = following_links(lambda: tar_members(again, [], links=True), endings=("",))
            return {name: TarMember.of(one) for name, one in found if name != one.name}

    for info in tar_members(file, problems, links=True):
        if member := TarMember.of(info) if info.isreg() else targets().get(posixpath.normpath(info.name)):
            file.seek(member.offset)
            yield _packed(info.name, MediaRef(location, member), member.size, partial(file.read, member.size))
        else:
            yield File(info.name, None, bytes)


def _streamed_files(location: str) -> Iterator[File]:
    for (offset, size, name), read in stream_members(location, links=True):
        media = MediaRef(location, SoughtMember(member_path(name) or name, ""))
        yield _packed(name, media if offset or suffix(name) not in TEXTS else None, size, read)


def samples(files: Iterator[File], is_exact: bool) -> Iterator[Sample]:
    """Divide neighbours whose names agree up to the first dot.

    WebDataset ends a key at that dot, as in `a.mp4` and `a.en.txt`. Yet ids have dots too, so a longer name
    is a key when both a medium and a text have it, as `a.1.mp4` and `a.1.txt` do. With `is_exact`, as in a
    plain folder, each medium is a sample unless it is a lesser twin, and a caption has just its name.
    """
    for short, run in groupby(files, lambda file: _key(file.name)):
        group = list(run) if short and not short.endswith("/") else []  # hidden files have no key
        keys = media = {file.stem for file in group if file.rank < _NONE}
        if not is_exact:
            keys = {_owner(file.stem, media) for file in group if file.kind in TEXTS} & media
        is_one = not is_exact and (not keys or (len(keys) == 1 and any(short == one.stem for one in group)))
        found: dict[str, list[File]] = {}
        for file in group:
            if file.kind == ".npy" and _OWN_MEMBER.fullmatch(file.name):
                raise UsageError(
                    f"{file.require().location} is a shard that prep built, and holds frames, not the media. "
                    "To copy some of its dataset's samples, use `prep select`; for another recipe, build "
                    "again from the original media"
                )
            found.setdefault(short if is_one else _owner(file.stem, keys), []).append(file)
        for key, own in found.items():
            own.sort(key=lambda file: file.stem != key)
            best, texts = min(own, key=attrgetter("rank")), [file for file in own if file.kind in TEXTS]
            if is_exact:
                yield from _exact_samples(own, best.rank, texts)
            elif best.rank < _NONE:
                alike = [file.name for file in own if file.kind == best.kind]
                yield Sample(
                    best.name, best, texts, len(alike) > 1 and series_of(alike[0]) == series_of(alike[1])
                )
            else:
                yield Sample(key, None, texts)


def _exact_samples(files: list[File], best: int, texts: list[File]) -> Iterator[Sample]:
    captions = [(text.name.rpartition(".")[0], text) for text in texts if text.kind in CAPTIONS]
    for file in (file for file in files if file.rank < _NONE):
        own = [text for name, text in captions if name == file.name]
        shared = [text for name, text in captions if name == file.name.rpartition(".")[0]]
        if own or (file.rank == best and (shared or file.kind in MEDIA_SUFFIXES)):
            yield Sample(file.name, file, own + shared + [text for text in texts if text.kind in SUBTITLES])


@lru_cache(256)
def _rank(kind: str) -> int:
    """Of the files of one sample, the lowest is its medium."""
    if kind in MEDIA_SUFFIXES:
        return standing(kind)
    return _NONE if kind in TEXTS or _NO_MEDIA.fullmatch(kind) else _NONE - 1


def _key(name: str) -> str:
    folder, slash, name = name.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _owner(stem: str, keys: set[str]) -> str:
    """The longest key that the stem starts with, up to a dot. Without one it is its own key."""
    key = stem
    while key and key not in keys:
        key = key.rpartition(".")[0]
    return key or stem
