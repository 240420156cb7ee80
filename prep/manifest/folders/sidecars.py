"""Media whose captions lie beside them, in a .txt or a subtitle file of the same name."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import islice

from prep.errors import Reason, UsageError
from prep.manifest.entries import MAX_ROW_CHARACTERS, Entry, Reader, RowError, malformed
from prep.manifest.folders.subtitles import SUBTITLE_SUFFIXES, TIMED_LINE, read_cues
from prep.manifest.layouts import Choice
from prep.manifest.locating import MediaRoot
from prep.media.files import MEDIA_SUFFIXES, open_text, read_blocks, reading, standing, suffix
from prep.media.frame_folder import folder_of_frames
from prep.values import VIDEO_SUFFIXES

_LANGUAGE = re.compile(r"[A-Za-z]{2,3}(?:[-_][A-Za-z0-9]+)*")
_TEXTS = (".txt", ".caption")
_BOX = re.compile(
    r"(\w+[ ,\t]+)?(-?[\d.]++(e-?\d+)?([ ,\t]+|$)){4,}+([\w-]+( \d)?)?"
)  # with a class at either end
_AT_A_TIME = re.compile(r"[(\[]?\d+:\d\d")
_FILES_CHECKED = 20
# Beside a caption, a file of any other kind is taken for its media, and is rejected if nothing decodes it.
_NO_MEDIA = re.compile(
    r"|\.(txt|caption|[ct]sv|jsonl?|md|rst|pdf|html?|xml|ya?ml|toml|np[yz]|pt|py|in|srt|vtt|zip|tar|gz)"
)


def read_sidecars(folder: MediaRoot, choice: Choice, may_be_bare: bool = False) -> Reader:
    if next(_pairs(folder, choice), None) is None:
        raise UsageError(f"{folder.location} holds no videos or images, and no metadata.csv or .tar files")
    first = next((found[0] for _, found in _pairs(folder, choice) if found), ".txt" * may_be_bare)
    if not first:
        raise UsageError(
            f"no file in {folder.location} has {_wanted(choice)} of the same name beside it; if the captions "
            "are in a table, give that file in place of the folder, and if there are none, pass --uncaptioned"
        )
    layout = choice.named_layout("folder" if suffix(first) in _TEXTS else "subtitles")
    is_checked = layout.reader == "folder" and (choice.options.uncaptioned or not choice.forced)
    doubt = _about_texts(folder, choice) if is_checked else None
    entries = partial(_entries, folder, choice, has_texts=not (doubt and choice.options.uncaptioned))
    if choice.options.uncaptioned:
        bare = (path.rpartition("/")[0] for path, found in islice(_pairs(folder, choice), 1000) if not found)
        clip = not choice.forced and folder_of_frames(folder.listing, folder.join, bare)
        doubt = (
            f"{folder.join(clip)} seems to hold the frames of one clip: pass --layout frames if it does, or "
            "--layout folder for stills"
            if clip
            else None
        )

    def content() -> Iterator[bytes]:
        return (ascii((one.source, one.caption, one.start, one.end)).encode() for one in entries())

    return Reader(layout, entries, content, doubt=doubt)


def _about_texts(folder: MediaRoot, choice: Choice) -> str | None:
    """Detectors keep their boxes in such files, and transcribers their timed lines."""
    doubts: list[str | None] = []
    for entry in islice(_entries(folder, choice), _FILES_CHECKED):
        lines = [line.strip()[:500] for line in (entry.caption or "")[:5000].split("\n") if line.strip()]
        if not lines or suffix(entry.place) not in _TEXTS:
            continue
        has_spans = any("-->" in line for line in lines) or 2 * sum(
            map(bool, map(TIMED_LINE.match, lines))
        ) > len(lines)
        has_starts = 2 * sum(map(bool, map(_AT_A_TIME.match, lines))) >= len(lines) > 1
        doubt = None
        if all(map(_BOX.fullmatch, lines[:5])):
            doubt = "numbers, such as boxes: pass"
        elif suffix(entry.source) in VIDEO_SUFFIXES and (has_spans or has_starts):
            doubt = "times: pass" + " --layout subtitles for a clip of each span," * has_spans
        doubts.append(doubt and f"{folder.join(entry.place)} holds {doubt}")
    if 2 * len(found := list(filter(None, doubts))) <= len(doubts):
        return None
    return f"{found[0]} --uncaptioned to leave these files unread, or --layout folder if they are captions"


def read_subtitle_file(location: str, name: str, root: MediaRoot, choice: Choice) -> Reader:
    """One subtitle file, for the video that has its name, with or without a language."""
    stem = name.rpartition(".")[0]
    shorter, _, last = stem.rpartition(".")
    has_tag = shorter and (_LANGUAGE.fullmatch(last) or suffix(stem) in VIDEO_SUFFIXES)
    for source in [stem, shorter] if has_tag else [stem]:
        try:
            path = root.find(source, VIDEO_SUFFIXES)
        except RowError as error:
            raise UsageError(f"{name}: {error.message}") from None
        if path:
            entries = partial(read_cues, location, name, source, path, choice.options)
            return Reader(choice.named_layout("subtitles"), entries, partial(read_blocks, location))
    raise UsageError(f"no video called {stem} is under {root.location}; give its folder with --media-root")


def _pairs(folder: MediaRoot, choice: Choice) -> Iterator[tuple[str, list[str]]]:
    """Each media file, with the files that could hold its captions."""
    for path in folder.listing.starting(""):
        extension = suffix(path)
        if _NO_MEDIA.fullmatch(extension):
            continue
        stem, rank = path[: -len(extension)], standing(path)
        beside = folder.listing.beside(stem)
        texts = [
            other
            for kind in _TEXTS
            for own in (path, stem)
            for other in beside
            if other[: -len(kind)] == own and suffix(other) == kind
        ]
        if extension in VIDEO_SUFFIXES:
            has_text = choice.reader == "folder" or (texts and choice.reader is None)
            cues = [] if has_text else _subtitles(path, stem, beside, choice.options.language)
            yield path, cues or ([] if choice.options.language and not has_text else texts[:1])
        elif choice.reader != "subtitles" and (texts or extension in MEDIA_SUFFIXES):
            twins = [
                one for one in beside if one.rpartition(".")[0] == stem and suffix(one) in MEDIA_SUFFIXES
            ]
            is_lesser = any(standing(twin) < rank or extension not in MEDIA_SUFFIXES for twin in twins)
            if not is_lesser or (texts and texts[0].rpartition(".")[0] == path):  # a caption to itself
                yield path, texts[:1]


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


def _entries(folder: MediaRoot, choice: Choice, has_texts: bool = True) -> Iterator[Entry]:
    for source, found in _pairs(folder, choice):
        path = folder.join(source)
        try:
            if not found or (suffix(found[0]) in _TEXTS and not has_texts):
                raise RowError(Reason.EMPTY_CAPTION, f"it does not have {_wanted(choice)} beside it")
            if len(found) > 1:
                raise malformed(f"it has subtitles in {found[0]} and {found[1]}: choose with --language")
            if suffix(location := folder.join(found[0])) in _TEXTS and choice.reader != "subtitles":
                with reading(location), open_text(location, choice.encoding) as file:
                    yield Entry(
                        found[0], source, file.read(MAX_ROW_CHARACTERS).removeprefix("\ufeff"), path=path
                    )
            else:
                yield from read_cues(location, found[0], source, path, choice.options)
        except RowError as error:
            yield Entry(source, source, path=path, error=error)
        except UsageError as error:  # one caption file that cannot be read does not stop the rest
            yield Entry(source, source, error=RowError(Reason.UNREADABLE, str(error)))


def _wanted(choice: Choice) -> str:
    tag = f".{choice.options.language}" if choice.options.language else ""
    kinds = {"folder": ".txt", "subtitles": f"{tag}.srt or {tag}.vtt"}
    return f"a {kinds.get(choice.reader or '', ', '.join(kinds.values()))} file"
