"""Which files of a folder or an archive belong together: a medium, and the texts that are named after it."""

import io
import posixpath
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import groupby, islice
from typing import IO, NamedTuple

from prep.errors import MediaError, Reason, UsageError
from prep.manifest.entries import RowError
from prep.manifest.locating import MediaRoot
from prep.media.archives import is_archive
from prep.media.files import MEDIA_SUFFIXES, is_folder, open_stored, read_blocks, reading, standing, suffix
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
_DIGITS = re.compile(r"\d+")
_NONE = 4  # the rank of what is no medium
_OWN_MEMBER = re.compile(r"\d{9,}_\d{4,}\.tokens\.npy")


class File(NamedTuple):
    name: str
    media: MediaRef | None  # None for a link that cannot be followed
    read: Callable[[], bytes]
    size: int = 0

    def require(self) -> MediaRef:
        if not self.media:
            cause = f"{self.name} is a link: make the tar with -h --hard-dereference"
            raise RowError(Reason.UNSUPPORTED, cause)
        return self.media

    def text(self, encoding: str | None) -> str:
        with reading(self.require().location):
            if self.size > _MOST_BYTES or len(data := self.read()) > _MOST_BYTES:
                raise RowError(Reason.TOO_LARGE, f"{self.name} is over the limit of {_MOST_BYTES:,} bytes")
            text = io.TextIOWrapper(io.BytesIO(data), encoding or "utf-8", errors="surrogateescape").read()
        return text.removeprefix("\ufeff")


class Sample(NamedTuple):
    name: str  # of its medium, or else its key
    media: File | None
    texts: list[File]  # the plainest name first, so `a.txt` comes before `a.url.txt`
    has_series: bool = False  # its medium is one of several such as `a.1.jpg` and `a.2.jpg`

    def having(self, kinds: tuple[str, ...]) -> list[File]:
        return [file for kind in kinds for file in self.texts if suffix(file.name) == kind]


def loose_files(root: MediaRoot) -> Iterator[File]:
    for key, run in groupby(filter(suffix, root.listing.starting("")), _key):
        paths = [path for path in root.listing.starting(f"{key}.") if _key(path) == key]
        for path in paths if next(run) == paths[0] else ():  # a folder `a.out` may lie among them
            yield loose_file(path, root.join(path))


def loose_file(name: str, location: str) -> File:
    return File(
        name, MediaRef(location), lambda: b"".join(islice(read_blocks(location), 2 * _MOST_BYTES >> 20))
    )


def files_in(location: str, problems: list[str]) -> Iterator[File]:
    """The visible files of an archive, or of an unpacked one. Where it breaks off goes into `problems`."""
    try:
        if not is_archive(location) and is_folder(location):
            yield from loose_files(MediaRoot(location))
        elif suffix(location) == ".zip":  # which has them in any order
            for name, piece, member in sorted(ZipMember.members(location), key=lambda one: _key(one[0])):
                yield File(name, MediaRef(piece, member), partial(member.read, piece), member.size)
        else:
            with reading(location), open_stored(location) as file:
                is_stream = location.lower().endswith(COMPRESSED_ENDINGS) or is_compressed(file)
                yield from _streamed_files(location) if is_stream else _plain_files(location, file, problems)
    except MediaError as error:
        if error.reason is Reason.UNREADABLE:  # its rows would be lost for a cause that can pass
            raise UsageError(f"{location}: {error}") from None
        problems.append(error.message)


def _plain_files(location: str, file: IO[bytes], problems: list[str]) -> Iterator[File]:
    @cache
    def targets() -> dict[str, TarMember]:
        with open_stored(location) as again:
            found = following_links(lambda: tar_members(again, [], links=True), endings=("",))
            return {name: TarMember.of(one) for name, one in found if name != one.name}

    for info in tar_members(file, problems, links=True):
        if member := TarMember.of(info) if info.isreg() else targets().get(posixpath.normpath(info.name)):
            is_text = suffix(info.name) in TEXTS and member.size <= _MOST_BYTES
            text = file.seek(member.offset) and file.read(member.size) if is_text else b""
            yield File(info.name, MediaRef(location, member), partial(bytes, text), member.size)
        else:
            yield File(info.name, None, bytes)


def _streamed_files(location: str) -> Iterator[File]:
    for (offset, size, name), read in stream_members(location, links=True):
        text = read() if (is_text := suffix(name) in TEXTS) and size <= _MOST_BYTES else b""
        media = MediaRef(location, SoughtMember(member_path(name) or name, ""))
        yield File(name, None if is_text and not offset else media, partial(bytes, text), size)


def samples(files: Iterator[File], is_exact: bool) -> Iterator[Sample]:
    """Divide neighbours whose names agree up to the first dot.

    WebDataset ends a key at that dot, as in `a.mp4` and `a.en.txt`. Yet ids have dots too, so a longer name
    is a key when both a medium and a text have it, as `a.1.mp4` and `a.1.txt` do. With `is_exact`, as in a
    plain folder, each medium is a sample unless it is a lesser twin, and a caption has just its name.
    """
    for short, run in groupby(files, lambda file: _key(file.name)):
        group = [(_stem(file.name), file) for file in run if not short.endswith("/") and short]
        keys = media = {stem for stem, file in group if _rank(file) < _NONE}
        if not is_exact:
            keys = {_owner(stem, media) for stem, file in group if suffix(file.name) in TEXTS} & media
        is_one = not is_exact and (not keys or (len(keys) == 1 and any(short == stem for stem, _ in group)))
        found: dict[str, list[File]] = {}
        for stem, file in group:
            found.setdefault(short if is_one else _owner(stem, keys), []).append(file)
        for key, own in found.items():
            if own_member := next((one for one in own if _OWN_MEMBER.fullmatch(one.name)), None):
                raise UsageError(
                    f"{own_member.require().location} is a shard that prep built, and holds frames, not the "
                    "media. To copy some of its dataset's samples, use `prep select`; for another recipe, "
                    "build again from the original media"
                )
            own.sort(key=lambda file: _stem(file.name) != key)
            best, texts = min(own, key=_rank), [file for file in own if suffix(file.name) in TEXTS]
            if is_exact:
                yield from _exact_samples(own, _rank(best), texts)
            elif _rank(best) < _NONE:
                shapes = [_DIGITS.sub("#", file.name) for file in (best, *own)]
                yield Sample(best.name, best, texts, shapes.count(shapes[0]) > 2)
            else:
                yield Sample(key, None, texts)


def _exact_samples(files: list[File], best: int, texts: list[File]) -> Iterator[Sample]:
    for file in (file for file in files if _rank(file) < _NONE):
        names = [file.name, file.name.rpartition(".")[0]]
        own = [text for name in names for text in texts if text.name.rpartition(".")[0] == name]
        own = [text for text in own if suffix(text.name) in CAPTIONS]
        is_media = (own or suffix(file.name) in MEDIA_SUFFIXES) and _rank(file) == best
        if is_media or (own and own[0].name.rpartition(".")[0] == file.name):
            yield Sample(file.name, file, own + [text for text in texts if suffix(text.name) in SUBTITLES])


def _rank(file: File) -> int:
    """Of the files of one sample, the lowest is its medium."""
    if (kind := suffix(file.name)) in MEDIA_SUFFIXES:
        return standing(file.name)
    return _NONE if kind in TEXTS or _NO_MEDIA.fullmatch(kind) else _NONE - 1


def _key(name: str) -> str:
    folder, slash, name = name.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _stem(name: str) -> str:
    """`a.1.mp4`, `a.1.txt` and `a.1.mp4.txt` all have the stem `a.1`."""
    stem = name[: len(name) - len(suffix(name))]
    return stem.rpartition(".")[0] if suffix(stem) in MEDIA_SUFFIXES else stem


def _owner(stem: str, keys: set[str]) -> str:
    """The longest key that the stem starts with, up to a dot. Without one it is its own key."""
    key = stem
    while key and key not in keys:
        key = key.rpartition(".")[0]
    return key or stem
