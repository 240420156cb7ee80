"""From the name or id in a manifest to the place of its media."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice, product, repeat
from typing import Any
from urllib.parse import quote, unquote

from prep.errors import MediaError, Reason
from prep.manifest.entries import ROWS_CHECKED, SPLIT_WORD, Entry, RowError, malformed
from prep.manifest.layouts import Candidate, Layout, on_youtube
from prep.media.archives import is_archive
from prep.media.clips import PackedClips, frames_at
from prep.media.files import MEDIA_SUFFIXES, SUFFIXES_OF, is_folder, is_video_name, standing, suffix
from prep.media.finding import expand, files_near, folder_of, is_glob
from prep.media.listing import Listing, composed, database
from prep.media.locations import absolute, is_http, is_url
from prep.media.members import Archives
from prep.media.ref import MediaRef
from prep.media.stream import SoughtMember
from prep.values import VIDEO_SUFFIXES

_WATCH_PAGE = re.compile(r"https?://([\w-]+\.)?(youtube\.com|youtu\.be)/", re.IGNORECASE)
_NUMBERED = re.compile(r"(.+)#\d+")
_TELLING = re.compile(r"(?!\d+\.)[^.]{8}")  # unlike `0.jpg` and `image.jpg`
_IN_FOLDER = re.compile(r"[/\\]")
_FOREIGN = re.compile(r"[/\\]|~[/\\]|[A-Za-z]:[/\\]|\w+://")


def without_caption_number(name: str) -> str:
    """Flickr8k calls the captions of `a.jpg` `a.jpg#0`, `a.jpg#1` and so on."""
    match = _NUMBERED.fullmatch(name) if "#" in name and not is_url(name) else None
    return match[1] if match and suffix(match[1]) in MEDIA_SUFFIXES else name


class MediaRoot:
    """The folder, archive or glob that relative names are in. It is listed once, if some row needs that."""

    def __init__(self, location: str) -> None:
        self.location, self.folder = location, folder_of(location)
        self.archives = Archives(location)
        self.clips = PackedClips(self.archives)
        self._prefix = self.folder.rstrip("/") + "/"
        self._web, self._is_local = is_http(location), not is_url(location)
        self._splits: dict[str, MediaRoot | None] = {}

    @cached_property
    def listing(self) -> Listing:
        if self.folder == self.location:
            return Listing(self.folder)
        matches = expand(self.location) if is_glob(self.location) else []
        folders = (match for match in matches if not is_archive(match) and is_folder(match))
        return Listing(self.folder, [folder.removeprefix(self._prefix) for folder in folders])

    @cached_property
    def _is_bare(self) -> bool:
        return self.folder == self.location and not self.archives

    def join(self, name: str) -> str:
        if name[0] in "./" or "/." in name or "//" in name:
            if name[0] == "/" or self._is_local:
                return posixpath.normpath(posixpath.join(self._prefix, name))
            scheme, _, rest = self._prefix.partition("://")
            return f"{scheme}://{posixpath.normpath(rest + (quote(name) if self._web else name))}"
        return self._prefix + (quote(name) if self._web else name)

    def as_given(self, entries: list[Entry], layout: Layout) -> Any:
        """What `locate` gives each, if all are web addresses, or all plain paths that need no search."""
        names = [entry.source for entry in entries if not entry.path]
        if not all(map(str.startswith, names, repeat(("https://", "http://")))):
            text, kinds = "\0".join(["", *names]), {name[name.rfind(".") :].lower() for name in names}
            is_tidy = text.isascii() and not any(part in text for part in ("\0.", "/.", "//", "\\"))
            if layout.frame_rate or kinds - MEDIA_SUFFIXES or not (is_tidy and self._prefix.isprintable()):
                return None
            is_sought = layout.anywhere or layout.clips or any(one.folder or one.url for one in entries)
            if any(name[0] != "/" for name in names) and (is_sought or self._web or not self._is_bare):
                return None
            names = [name if name[0] == "/" else self._prefix + name for name in names]
        refs = map(tuple.__new__, repeat(MediaRef), zip(names, repeat(None)))
        return list(refs) if len(names) == len(entries) else None

    def locate(self, entry: Entry, layout: Layout) -> tuple[MediaRef, Any]:
        """The media, and any span that its name gives. A file wins over a member, and that over a URL."""
        if is_url(source := entry.source):
            return MediaRef(absolute(source) if source.startswith("file://") else source), None
        name, holds = source.replace("\\", "/"), layout.holds
        if layout.frame_rate:
            return self._frames(name, entry, layout, layout.frame_rate)
        if self._is_local and not name.isascii():
            name = self._respelled(name)
        if name.startswith(("/", "../")):
            return MediaRef(self.join(name)), None
        if entry.folder and self.has(f"{entry.folder}/{name}"):
            return MediaRef(self.join(f"{entry.folder}/{name}")), None
        if entry.folder and (own := self._split_root(entry.folder)) and not self.has(name):
            return own.locate(replace(entry, source=name.removeprefix(f"{entry.folder}/"), folder=""), layout)
        # A YouTube address leads to a page, not to a file that could be downloaded.
        url = entry.url if isinstance(entry.url, str) and is_url(entry.url) else None
        url = None if url and _WATCH_PAGE.match(url) else url
        if (extension := suffix(name)) not in MEDIA_SUFFIXES:
            extension = ""
        elif url is None and not (layout.anywhere or layout.clips):
            if self._is_bare or self.has(name):
                return MediaRef(self.join(name)), None
            name = posixpath.normpath(name)
            if self.folder != self.location and (found := self.find(name[: -len(extension)], {extension})):
                return MediaRef(found), None
            return self.packed([Candidate(name)], "", None, f"no file called {name!r}")
        stem = posixpath.normpath(name[: len(name) - len(extension)])
        # Another extension will do, but not another kind: a.jpg is only the thumbnail of a missing a.mp4.
        if extension:
            is_still = extension in SUFFIXES_OF["stills"] and (extension != ".gif" or holds == "stills")
            holds = "stills" if is_still else "videos"
        elif holds == "either" and url and is_video_name(url.partition("?")[0]):
            holds = "videos"
        candidates = layout.candidates(stem, entry)
        for candidate in candidates:
            if found := self.find(candidate.name, SUFFIXES_OF[holds], extension):
                return MediaRef(found), candidate.span
        if not url and ((self._web and not self.archives) or self._is_listed(name)):
            return MediaRef(self.join(name)), None  # not an id, but a file with an unusual extension or none
        kind = {"videos": "video", "stills": "image", "either": "video or image"}[holds]
        packed = [one._replace(name=one.name + extension) for one in candidates]
        return self.packed(packed, "" if extension else holds, url, f"no {kind} called {stem!r}")

    def _frames(self, name: str, entry: Entry, layout: Layout, rate: float) -> tuple[MediaRef, Any]:
        stem = name.rpartition(".")[0] if suffix(name) in VIDEO_SUFFIXES else name.rstrip("/") or name
        for folder, span in (candidates := layout.candidates(stem, entry)):
            if is_folder(self.join(folder)):
                return frames_at(self.join(folder), rate), span
        try:
            return self.clips.find(candidates[0].name, rate), candidates[0].span
        except MediaError as error:
            raise RowError(error.reason, error.message) from None

    def _respelled(self, name: str) -> str:
        """In the form of Unicode that the disk has, which may differ between the folder and the file."""
        folder, slash, file = name.rpartition("/")
        forms: Any = [
            [one, composed(one), unicodedata.normalize("NFD", one)] for one in (folder + slash, file)
        ]
        return next(filter(self.has, dict.fromkeys(map("".join, product(*forms)))), name)

    def _split_root(self, folder: str) -> "MediaRoot | None":
        """A split's folder that holds media beside its table. Another split may use the same names."""
        if folder not in self._splits:
            path, root = self.join(folder), None
            if SPLIT_WORD.search(folder) and self.folder == self.location and is_folder(path):
                own = files_near(path, lambda name: is_archive(name) or suffix(name) in MEDIA_SUFFIXES)
                root = MediaRoot(path) if next(own, None) else None
            self._splits[folder] = root
        return self._splits[folder]

    def packed(self, names: list[Candidate], holds: str, url: str | None, lack: str) -> tuple[MediaRef, Any]:
        """Where media is that no loose file holds."""
        try:
            for name, span in names if self.archives else []:
                if found := self.archives.find(SoughtMember(name, holds)):
                    return found, span
        except MediaError as ambiguity:
            raise RowError(ambiguity.reason, ambiguity.message) from None
        if self.archives.streams:
            # The span is planned before any member is seen, so of names that differ in it the first counts.
            name, span = names[0]
            name = names[-1].name if names[-1].span == span and "/" in name else name
            return MediaRef(self.location, SoughtMember(name, holds, url)), span
        if url:
            return MediaRef(url), None
        absent = self.archives.absent(lack)
        error = RowError(absent.reason, absent.message)
        if absent.reason is not Reason.MISSING:
            error.media = MediaRef(self.location, SoughtMember(names[0].name, holds))
        raise error

    def has(self, name: str) -> bool:
        name = name.removeprefix(self._prefix)
        return os.path.exists(self.join(name)) if self._is_local else self._is_listed(name)

    def _is_listed(self, name: str) -> bool:
        name = posixpath.normpath(name)
        return next(self.listing.starting(name), None) == name

    def find(self, name: str, suffixes: frozenset[str] | set[str], preferred: str = "") -> str | None:
        """The file called `name`, with one of these extensions, in the root or any folder below it."""
        folder, _, stem = name.rpartition("/")
        paths = [path for path in self.listing.named(stem) if suffix(path) in suffixes]
        if folder := composed(folder):
            paths = [path for path in paths if composed(f"/{posixpath.dirname(path)}").endswith(f"/{folder}")]
        if len(paths) > 1:

            def rank(path: str) -> tuple[Any, ...]:
                kind = 1.5 if suffix(path) == ".gif" and ".mp4" not in suffixes else standing(path)
                return suffix(path) != preferred, kind, posixpath.dirname(path) != folder, stem not in path

            best = min(map(rank, paths))
            paths = sorted((p for p in paths if rank(p) == best), key=lambda p: (suffix(p) != ".mp4", p))
            if other := next((p for p in paths if posixpath.dirname(p) != posixpath.dirname(paths[0])), None):
                raise malformed(
                    f"{name!r} can be {paths[0]} or {other}: give a --media-root that holds only one"
                )
        return self.join(paths[0]) if paths else None


class Moved:
    """Files that a table knows by their paths on another machine, or by the URLs that they came from.

    Such a file's path under the root is the end of its old one, and of no other row's.
    """

    def __init__(self, root: MediaRoot, sources: Callable[[], Iterator[str]], is_named: bool) -> None:
        self._root, self._sources, self._is_named = root, sources, is_named
        is_loose = is_named and not is_url(root.location) and not root.archives
        self._may_be_old = _IN_FOLDER.search if is_loose else _FOREIGN.match

    @cached_property
    def is_likely(self) -> bool:
        """A URL's name may be a file's by chance, so that takes a root which was named, or many that tell."""
        first = list(filter(self._may_be_old, islice(self._sources(), ROWS_CHECKED)))
        if not (names := {_steps(url)[-1] for url in first if is_url(url)}):
            return bool(first) and not any(map(self._is_there, first))
        near = files_near(self._root.folder, set(filter(_TELLING.match, names)).__contains__)
        return not is_url(self._root.location) and (self._is_named or 2 * len(list(near)) > len(names))

    def _is_there(self, source: str) -> bool:
        return source.startswith("file://") or os.path.exists(self._root.join(source.replace("\\", "/")))

    @cached_property
    def _endings(self) -> Any:
        rows = ([_backwards(_steps(one)), ascii(one)] for one in filter(self._may_be_old, self._sources()))
        return database("sources (ending, source)", rows, "ending, source")

    def find(self, source: str) -> MediaRef | None:
        root, steps = self._root, _steps(source)
        if not self._may_be_old(source) or self._is_there(source):
            return None
        if video := on_youtube(source):
            return MediaRef(found) if (found := root.find(video.partition(":")[2], VIDEO_SUFFIXES)) else None
        extension, url = suffix(steps[-1]), source if is_url(source) else None
        for at in range(len(steps) if extension in MEDIA_SUFFIXES else 0):
            tail, ending, media = "/".join(steps[at:]), _backwards(steps[at:]), None
            with suppress(RowError):
                if (
                    found := root.join(tail)
                    if root.has(tail)
                    else url and root.find(tail[: -len(extension)], {extension})
                ):
                    media = MediaRef(found)
                elif root.archives and (at == len(steps) - 1 or not root.archives.streams):
                    media, _ = root.packed([Candidate(tail)], "", url if root.archives.streams else None, "")
            if media:
                query = "SELECT DISTINCT ending, source FROM sources WHERE ending >= ? AND ending < ? LIMIT 2"
                owners = self._endings.execute(query, [ending, f"{ending}~"]).fetchall()
                return media if len(owners) < 2 else None
        return None


def _steps(source: str) -> list[str]:
    path = unquote(re.sub(r"^\w+://|[?#].*", "", source)) if is_url(source) else source.replace("\\", "/")
    return [step for step in path.split("/") if step not in ("", ".", "..")] or [""]


def _backwards(steps: list[str]) -> str:
    return "".join(f"{step!a}/" for step in reversed(steps))
