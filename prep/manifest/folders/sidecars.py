"""Media whose captions lie beside them, in a .txt or a subtitle file of the same name."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import islice

from prep.errors import Reason, UsageError
from prep.manifest.entries import MAX_ROW_CHARACTERS, Entry, Reader, RowError, malformed
from prep.manifest.files import MEDIA_SUFFIXES, open_text, read_blocks, reading, suffix
from prep.manifest.folders.subtitles import SUBTITLE_SUFFIXES, read_cues
from prep.manifest.locating import MediaRoot
from prep.manifest.options import ManifestOptions
from prep.values import VIDEO_SUFFIXES

_LANGUAGE = re.compile(r"[A-Za-z]{2,3}(?:[-_][A-Za-z0-9]+)*")


def read_sidecars(folder: MediaRoot, options: ManifestOptions) -> Reader:
    if next(_pairs(folder, options), None) is None:
        raise UsageError(f"{folder.location} holds no videos or images, and no metadata.csv or .tar files")
    first = next((found[0] for _, found in _pairs(folder, options) if found), None)
    if first is None and not options.uncaptioned:
        raise UsageError(
            f"no file in {folder.location} has {_wanted(options)} of the same name beside it; "
            "if the captions are in a table, give that file in place of the folder"
        )
    entries = partial(_entries, folder, options)
    layout = "folder" if suffix(first or ".txt") == ".txt" else "subtitles"
    return Reader(
        layout, entries, lambda: (ascii((e.source, e.caption, e.start, e.end)).encode() for e in entries())
    )


def read_subtitle_file(location: str, name: str, root: MediaRoot, options: ManifestOptions) -> Reader:
    """One subtitle file, for the video that has its name, with or without a language."""
    stem = name.rpartition(".")[0]
    shorter, _, last = stem.rpartition(".")
    for source in (
        [stem, shorter]
        if shorter and (_LANGUAGE.fullmatch(last) or suffix(stem) in VIDEO_SUFFIXES)
        else [stem]
    ):
        try:
            path = root.find(source, VIDEO_SUFFIXES)
        except RowError as error:
            raise UsageError(f"{name}: {error.message}") from None
        if path:
            entries = partial(read_cues, location, name, source, path, options)
            return Reader("subtitles", entries, partial(read_blocks, location))
    raise UsageError(f"no video called {stem} is under {root.location}; give its folder with --media-root")


def _pairs(folder: MediaRoot, options: ManifestOptions) -> Iterator[tuple[str, list[str]]]:
    """Each media file, with the files that could hold its captions."""
    for path in folder.listing.starting(""):
        extension = suffix(path)
        if extension not in MEDIA_SUFFIXES:
            continue
        stem = path[: -len(extension)]
        beside = list(islice(folder.listing.starting(f"{stem}."), 1000))
        texts = [
            other for own in (path, stem) for other in beside if other[:-4] == own and suffix(other) == ".txt"
        ]
        if extension not in VIDEO_SUFFIXES:
            # A picture with a video's name is its thumbnail, unless it has a caption to itself.
            has_video = any(
                suffix(other) in VIDEO_SUFFIXES and other.rpartition(".")[0] == stem for other in beside
            )
            if options.layout == "subtitles" or (has_video and not (texts and texts[0][:-4] == path)):
                continue
            yield path, texts[:1]
        elif options.layout == "folder" or (texts and options.layout is None):
            yield path, texts[:1]
        else:
            yield path, _subtitles(path, stem, beside, options.language)


def _subtitles(path: str, stem: str, beside: list[str], language: str | None) -> list[str]:
    """One file a language, WebVTT before SRT. With none asked for, the file that names none."""
    by_language: dict[str, str] = {}
    for other in sorted(beside, key=lambda other: suffix(other) != ".vtt"):
        if suffix(other) in SUBTITLE_SUFFIXES:
            tag = other[len(path if other.startswith(f"{path}.") else stem) + 1 : -4]
            if not tag or _LANGUAGE.fullmatch(tag):
                by_language.setdefault(tag.lower(), other)
    wanted = (language or "").lower()
    if wanted in by_language:
        return [by_language[wanted]]
    return [other for tag, other in by_language.items() if not wanted or re.split("[-_]", tag)[0] == wanted]


def _entries(folder: MediaRoot, options: ManifestOptions) -> Iterator[Entry]:
    for source, found in _pairs(folder, options):
        try:
            if not found and options.uncaptioned:
                yield Entry(source, source, path=folder.join(source))
                continue
            if not found:
                raise RowError(Reason.EMPTY_CAPTION, f"it does not have {_wanted(options)} beside it")
            if len(found) > 1:
                raise malformed(f"it has subtitles in {found[0]} and {found[1]}: choose with --language")
            location = folder.join(found[0])
            if suffix(location) == ".txt":
                with reading(location), open_text(location, options.encoding) as file:
                    caption = file.read(MAX_ROW_CHARACTERS).removeprefix("\ufeff")
                yield Entry(found[0], source, caption, path=folder.join(source))
            else:
                yield from read_cues(location, found[0], source, folder.join(source), options)
        except RowError as error:
            yield Entry(source, source, error=error)
        except UsageError as error:  # one caption file that cannot be read does not stop the rest
            yield Entry(source, source, error=RowError(Reason.UNREADABLE, str(error)))


def _wanted(options: ManifestOptions) -> str:
    subtitles = f".{options.language}.srt or .{options.language}.vtt" if options.language else ".srt or .vtt"
    kinds = {"folder": ".txt", "subtitles": subtitles, None: f".txt, {subtitles}"}
    return f"a {kinds[options.layout]} file"
