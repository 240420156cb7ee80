"""From the name or id in a manifest to the place of its media."""

import os
import posixpath
import re
from dataclasses import replace
from functools import cached_property
from typing import Any
from urllib.parse import quote

from prep.errors import Reason
from prep.manifest.archives import Archives
from prep.manifest.entries import Entry, RowError, malformed
from prep.manifest.files import MEDIA_SUFFIXES, SUFFIXES_OF, is_folder, suffix
from prep.manifest.finding import expand, files_near, folder_of, is_archive, is_glob
from prep.manifest.layouts import Candidate, Layout
from prep.manifest.listing import Listing
from prep.manifest.splits import SPLIT_WORD
from prep.media.locations import absolute, is_http, is_url
from prep.media.ref import MediaRef
from prep.media.stream import SoughtMember
from prep.values import VIDEO_SUFFIXES

_WATCH_PAGE = re.compile(r"https?://([\w-]+\.)?(youtube\.com|youtu\.be)/", re.IGNORECASE)
_NUMBERED = re.compile(r"(.+)#\d+")


def is_video_name(name: str) -> bool:
    """A GIF does not count, because collections of images have those too."""
    return (extension := suffix(name)) in VIDEO_SUFFIXES and extension != ".gif"


def without_caption_number(name: str) -> str:
    """Flickr8k calls the captions of `a.jpg` `a.jpg#0`, `a.jpg#1` and so on."""
    match = _NUMBERED.fullmatch(name) if "#" in name and not is_url(name) else None
    return match[1] if match and suffix(match[1]) in MEDIA_SUFFIXES else name


class MediaRoot:
    """The folder, archive or glob that relative names are in. It is listed once, if some row needs that."""

    def __init__(self, location: str) -> None:
        self.location, self.folder = location, folder_of(location)
        self.archives = Archives(location)
        self._prefix = self.folder.rstrip("/") + "/"
        self._web = is_http(location)
        self._splits: dict[str, MediaRoot | None] = {}

    @cached_property
    def listing(self) -> Listing:
        if self.folder == self.location:
            return Listing(self.folder)
        matches = expand(self.location) if is_glob(self.location) else []
        folders = (match for match in matches if not is_archive(match) and is_folder(match))
        return Listing(self.folder, [folder.removeprefix(self._prefix) for folder in folders])

    def join(self, name: str) -> str:
        if name[0] in "./" or "/." in name or "//" in name:
            if name[0] == "/" or not is_url(self.location):
                return posixpath.normpath(posixpath.join(self._prefix, name))
            scheme, _, rest = self._prefix.partition("://")
            return f"{scheme}://{posixpath.normpath(rest + (quote(name) if self._web else name))}"
        return self._prefix + (quote(name) if self._web else name)

    def locate(self, entry: Entry, layout: Layout, holds: str) -> tuple[MediaRef, Any]:
        """The row's media, and its span if the id gives one. A file wins over a member, and that over a URL.

        `holds` is the kind of media that an id stands for.
        """
        if is_url(entry.source):
            return MediaRef(
                absolute(entry.source) if entry.source.startswith("file://") else entry.source
            ), None
        name = entry.source.replace("\\", "/")
        # A YouTube address leads to a page, not to a file that could be downloaded.
        url = entry.url if isinstance(entry.url, str) and is_url(entry.url) else None
        url = None if url and _WATCH_PAGE.match(url) else url
        if name.startswith(("/", "../")):
            return MediaRef(self.join(name)), None
        if entry.folder and self._has(f"{entry.folder}/{name}"):
            return MediaRef(self.join(f"{entry.folder}/{name}")), None
        if entry.folder and (own := self._split_root(entry.folder)) and not self._has(name):
            inside = replace(entry, source=name.removeprefix(f"{entry.folder}/"), folder="")
            return own.locate(inside, layout, holds)
        extension = suffix(name)
        if extension not in MEDIA_SUFFIXES:
            extension = ""
        elif url is None and layout.holds != "stills":
            is_plain = self.folder == self.location
            if (is_plain and not self.archives) or self._has(name):
                return MediaRef(self.join(name)), None
            name = posixpath.normpath(name)
            if not is_plain and (found := self.find(name[: -len(extension)], frozenset([extension]))):
                return MediaRef(found), None
            return self._packed([Candidate(name)], "", None, f"no file called {name!r}")
        stem = posixpath.normpath(name[: len(name) - len(extension)])
        # Another extension will do, but not another kind: a.jpg is only the thumbnail of a missing a.mp4.
        if extension:
            holds = "stills" if extension in SUFFIXES_OF["stills"] else "videos"
        elif holds == "either" and url and is_video_name(url.partition("?")[0]):
            holds = "videos"
        suffixes = VIDEO_SUFFIXES if extension == ".gif" and layout.holds != "stills" else SUFFIXES_OF[holds]
        candidates = list(layout.candidates(stem, entry))
        for candidate in candidates:
            if found := self.find(candidate.name, suffixes, extension):
                return MediaRef(found), candidate.span
        if not url and ((self._web and not self.archives) or self._is_listed(name)):
            return MediaRef(self.join(name)), None  # not an id, but a file with an unusual extension or none
        kind = {"videos": "video", "stills": "image", "either": "video or image"}[holds]
        if extension:
            candidates, holds = [one._replace(name=one.name + extension) for one in candidates], ""
        return self._packed(candidates, holds, url, f"no {kind} called {stem!r}")

    def _split_root(self, folder: str) -> "MediaRoot | None":
        """A split's folder that holds media beside its table. Another split may use the same names."""
        if folder not in self._splits:
            path, root = self.join(folder), None
            if SPLIT_WORD.search(folder) and self.folder == self.location and is_folder(path):
                own = files_near(path, lambda name: is_archive(name) or suffix(name) in MEDIA_SUFFIXES)
                root = MediaRoot(path) if next(own, None) else None
            self._splits[folder] = root
        return self._splits[folder]

    def _packed(
        self, candidates: list[Candidate], holds: str, url: str | None, lacking: str
    ) -> tuple[MediaRef, Any]:
        """Where media is that no loose file holds."""
        for name, span in candidates if self.archives else []:
            if found := self.archives.find(SoughtMember(name, holds)):
                return found, span
        if self.archives.streams:
            # The span is planned before any member is seen, so of names that differ in it the first counts.
            name, span = candidates[0]
            name = candidates[-1].name if candidates[-1].span == span and "/" in name else name
            return MediaRef(self.location, SoughtMember(name, holds, url)), span
        if url:
            return MediaRef(url), None
        absent = self.archives.absent(lacking)
        error = RowError(absent.reason, absent.message)
        if absent.reason is not Reason.MISSING:
            error.media = MediaRef(self.location, SoughtMember(candidates[0].name, holds))
        raise error

    def _has(self, name: str) -> bool:
        return self._is_listed(name) if is_url(self.location) else os.path.exists(self.join(name))

    def _is_listed(self, name: str) -> bool:
        name = posixpath.normpath(name)
        return next(self.listing.starting(name), None) == name

    def find(self, name: str, suffixes: frozenset[str], preferred: str = "") -> str | None:
        """The file called `name`, with one of these extensions, in the root or any folder below it."""
        folder, _, stem = name.rpartition("/")
        paths = [path for path in self.listing.named(stem) if suffix(path) in suffixes]
        if folder:
            paths = [path for path in paths if f"/{posixpath.dirname(path)}".endswith(f"/{folder}")]
        if len(paths) > 1:
            # A picture with a video's name is its thumbnail.
            paths = (
                [path for path in paths if suffix(path) == preferred]
                or [path for path in paths if (suffix(path) in VIDEO_SUFFIXES) == (".mp4" in suffixes)]
                or paths
            )
            paths = [path for path in paths if posixpath.dirname(path) == folder] or paths
            paths.sort(key=lambda path: (suffix(path) != ".mp4", path))
            if other := next((p for p in paths if posixpath.dirname(p) != posixpath.dirname(paths[0])), None):
                raise malformed(
                    f"{name!r} can be {paths[0]} or {other}: give a --media-root that holds only one"
                )
        return self.join(paths[0]) if paths else None
