"""From the name or id in a manifest to the place of its media."""

import posixpath
import re
from functools import cached_property
from urllib.parse import quote

from prep.errors import Reason
from prep.manifest.entries import Entry, RowError, malformed
from prep.manifest.files import suffix
from prep.manifest.layouts import Layout
from prep.manifest.listing import Listing
from prep.media.locations import absolute, is_http, is_url
from prep.values import STILL_SUFFIXES, VIDEO_SUFFIXES

MEDIA_SUFFIXES = VIDEO_SUFFIXES | STILL_SUFFIXES
_SUFFIXES = {"videos": VIDEO_SUFFIXES, "stills": STILL_SUFFIXES | {".gif"}, "either": MEDIA_SUFFIXES}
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
    """The folder that relative names are under. It is listed once, and only if some row needs that."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._prefix = location.rstrip("/") + "/"
        self._web = is_http(location)

    @cached_property
    def listing(self) -> Listing:
        return Listing(self.location)

    def join(self, name: str) -> str:
        if name[0] in "./" or "/." in name or "//" in name:
            if name[0] == "/" or not is_url(self.location):
                return posixpath.normpath(posixpath.join(self._prefix, name))
            scheme, _, rest = self._prefix.partition("://")
            return f"{scheme}://{posixpath.normpath(rest + (quote(name) if self._web else name))}"
        return self._prefix + (quote(name) if self._web else name)

    def locate(self, entry: Entry, layout: Layout, holds: str) -> tuple[str, tuple[float, float] | None]:
        """The row's media, and its span if the id gives one. A local file wins over the row's URL.

        `holds` is the kind of media that an id stands for.
        """
        if is_url(entry.source):
            return absolute(entry.source) if entry.source.startswith("file://") else entry.source, None
        name = entry.source.replace("\\", "/")
        # A YouTube address leads to a page, not to a file that could be downloaded.
        url = entry.url if isinstance(entry.url, str) and is_url(entry.url) else None
        url = None if url and _WATCH_PAGE.match(url) else url
        extension = suffix(name)
        if extension not in MEDIA_SUFFIXES:
            extension = ""
        elif url is None and layout.holds != "stills":
            return self.join(name), None
        if name.startswith(("/", "../")):
            return self.join(name), None
        stem = posixpath.normpath(name[: len(name) - len(extension)])
        # Another extension will do, but not another kind: a.jpg is only the thumbnail of a missing a.mp4.
        if extension:
            holds = "stills" if extension in _SUFFIXES["stills"] else "videos"
        elif holds == "either" and url and is_video_name(url.partition("?")[0]):
            holds = "videos"
        suffixes = VIDEO_SUFFIXES if extension == ".gif" and layout.holds != "stills" else _SUFFIXES[holds]
        for candidate in layout.candidates(stem, entry.extra or {}):
            if found := self.find(candidate.name, suffixes, extension):
                return found, candidate.span
        if url:
            return url, None
        if self._web or next(self.listing.starting(posixpath.normpath(name)), None) == posixpath.normpath(
            name
        ):
            return self.join(name), None  # not an id, but a file with an unusual extension or none
        kind = {"videos": "video", "stills": "image", "either": "video or image"}[holds]
        raise RowError(Reason.MISSING, f"no {kind} called {stem!r} is under {self.location}")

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
