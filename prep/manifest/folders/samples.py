"""Media whose captions lie beside them, loose or in archives such as video2dataset's and img2dataset's."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from prep.errors import MediaError, Reason, UsageError
from prep.manifest.cells import Captions, class_code
from prep.manifest.class_names import CLASS_CODE, about_codes, read_class_names
from prep.manifest.entries import ROWS_CHECKED, Entry, Reader, RowError, malformed, split_name
from prep.manifest.folders import sidecars
from prep.manifest.folders.sidecars import CAPTIONS, NOTES, SUBTITLES, File, Sample, files_in, samples
from prep.manifest.folders.subtitles import LANGUAGE, TIMED_LINE, in_language, read_cues
from prep.manifest.formats.jsonlines import parse_object
from prep.manifest.layouts import Choice, on_youtube, says
from prep.manifest.locating import MediaRoot
from prep.manifest.times import as_span
from prep.media.clips import folder_of_frames
from prep.media.files import is_video_name, open_stored, read_blocks, reading, suffix
from prep.media.locations import is_http
from prep.media.store import Store
from prep.values import VIDEO_SUFFIXES

_CAPTION_FIELD = re.compile(r"(?!neg|foil|num_|n_|has_)(\w+_)?captions?(_?\d+)?", re.IGNORECASE)
# A class may stand at either end.
_BOX = re.compile(r"(\w+[ ,\t]+)?(-?[\d.]++(e-?\d+)?([ ,\t]+|$)){4,}+([\w-]+( \d)?)?")
_AT_A_TIME = re.compile(r"[(\[]?\d+:\d\d")
_APART = "in a tar, a sample's files must follow each other, as `tar --sort=name` puts them"
_SERIES = (
    "its sample has several numbered files. --layout tars takes the first; for frames, put them in a folder "
    "for each clip, list those in a table, and pass --layout frames"
)
_FILES_COMPARED = 20


def read_folder(root: MediaRoot, choice: Choice, may_be_bare: bool = False) -> Reader:
    def found() -> Iterator[Sample]:
        every = samples(sidecars.loose_files(root), is_exact=True)
        return (one for one in every if choice.reader != "subtitles" or suffix(one.name) in VIDEO_SUFFIXES)

    def entries() -> Iterator[Entry]:
        return (entry for sample in found() for entry in _entries(sample, "", choice, is_exact=True))

    def content() -> Iterator[bytes]:
        return (ascii((one.source, one.caption, one.start, one.end)).encode() for one in entries())

    if next(found(), None) is None:
        raise UsageError(f"{root.location} holds no videos or images, and no metadata.csv or .tar files")
    texts = (file.name for sample in found() for file in _caption_files(sample, choice))
    if not (first := next(texts, ".txt" * may_be_bare)):
        raise UsageError(
            f"no file in {root.location} has {_wanted(choice)} of the same name beside it; if the captions "
            "are in a table, give that file in place of the folder, and if there are none, pass --uncaptioned"
        )
    bare = ((one.name, one.media.require()) for one in islice(found(), 10_000) if one.media and not one.texts)
    clip = folder_of_frames(bare, root.archives) if choice.options.uncaptioned and not choice.forced else None
    layout = choice.named_layout("folder" if suffix(first) in CAPTIONS else "subtitles")
    doubt = None if clip is None else about_frames(root, clip, "--layout folder")
    return Reader(layout, lambda: _without_other_texts(entries(), choice), content, doubt=doubt)


def read_subtitle_file(location: str, root: MediaRoot, choice: Choice) -> Reader:
    """One subtitle file, for the video that has its name, with or without a language."""
    name = location.rpartition("/")[2]
    shorter, _, last = (stem := name.rpartition(".")[0]).rpartition(".")
    has_tag = shorter and (LANGUAGE.fullmatch(last) or suffix(stem) in VIDEO_SUFFIXES)
    try:
        paths = {one: root.find(one, VIDEO_SUFFIXES) for one in ([stem, shorter] if has_tag else [stem])}
        if not (source := next(filter(paths.get, paths), None)):
            raise UsageError(f"no video {stem} is in {root.location}: pass --media-root")
        text = sidecars.loose_file(name, location).text(choice.encoding)
    except RowError as error:
        raise UsageError(f"{name}: {error.message}") from None
    entries = partial(read_cues, text, Entry(name, source, path=paths[source]), choice.options)
    return Reader(choice.named_layout("subtitles"), entries, partial(read_blocks, location))


def about_frames(root: MediaRoot, folder: str, for_stills: str) -> str:
    return (
        f"{folder or 'the top'} in {root.location} seems to hold the frames of one clip: pass --layout "
        f"frames if it does, or {for_stills} for stills"
    )


def read_archives(folder: str, names: list[str], choice: Choice) -> Reader:
    """Archives in a folder, or in its subfolders, which are then the splits."""
    layout, wanted = choice.named_layout("tars"), choice.options.split
    splits = {name: name.split("/")[-2] for name in names if "/" in name}
    if wanted is not None:
        names = [name for name in names if split_name(splits.get(name)) == split_name(wanted)] or names
    # CLIP_benchmark keeps these two files beside the folders of its splits.
    kind, file = (_near(f"{folder}/{names[0]}", name) for name in ("dataset_type.txt", "classnames.txt"))
    has_lines = bool(kind and b"retrieval" in next(read_blocks(kind), b""))
    file = file if layout.class_names is None else layout.class_names
    classes = read_class_names(file) if file else {}

    def packed() -> Iterator[Entry]:
        for name in names:
            problems: list[str] = []
            for sample in samples(files_in(f"{folder}/{name}", problems), is_exact=False):
                for entry in _entries(sample, f"{name}/", choice, is_exact=False):
                    entry.split, entry.path = splits.get(name), entry.path or f"{folder}/{name}"
                    yield entry
            yield from (Entry(name, name, error=RowError(Reason.TRUNCATED, one)) for one in problems)

    def entries() -> Iterator[Entry]:
        return _with_fields(_without_other_texts(packed(), choice), names[0], choice, classes, has_lines)

    return Reader(layout, entries, partial(_content, folder, names), bool(splits), typed=True)


def _near(tar: str, name: str) -> str | None:
    for levels in (1, 2):
        with suppress(UsageError, OSError):
            if not is_http(tar) and Store(file := f"{tar.rsplit('/', levels)[0]}/{name}").exists(""):
                return file
    return None


def _content(folder: str, names: list[str]) -> Iterator[bytes]:
    """Only the name, size and start of each archive, since reading all of them could take hours."""
    for location in (f"{folder}/{name}" for name in names):
        if sidecars.is_unpacked(location):
            texts = (file for file in files_in(location, []) if file.kind in sidecars.TEXTS)
            yield from (ascii(file.name).encode() + (file.read() or b"") for file in texts)
            continue
        with reading(location), open_stored(location) as file:
            yield file.read(2**14) + ascii((location.rpartition("/")[2], file.seek(0, 2))).encode()


def _caption_files(sample: Sample, choice: Choice) -> list[File]:
    """Several are subtitles in several languages."""
    texts, language = sample.having(CAPTIONS)[:1], choice.options.language
    has_text = choice.reader in ("folder", "tars") or (sample.having(CAPTIONS + NOTES) and not choice.reader)
    if has_text or suffix(sample.name) not in VIDEO_SUFFIXES:
        return texts
    return in_language(sample.name, sample.having(SUBTITLES), language) or ([] if language else texts)


def _wanted(choice: Choice) -> str:
    tag = f".{choice.options.language}" if choice.options.language else ""
    kinds = {"folder": ".txt", "subtitles": f"{tag}.srt or {tag}.vtt"}
    return f"a {kinds.get(str(choice.reader), ', '.join(kinds.values()))} file"


def _entries(sample: Sample, prefix: str, choice: Choice, is_exact: bool) -> Iterator[Entry]:
    entry = Entry(prefix + sample.name, prefix + sample.name)
    try:
        notes = {file.kind: file.text("utf-8") for file in reversed(sample.having(NOTES))}
        if isinstance(meta := parse_object(notes[".json"]) if notes.get(".json") else {}, RowError):
            raise meta
        if isinstance(url := meta.get("url"), str) and url:
            entry.source = url
            if is_video_name(sample.name) and "://" in url:  # the clips of one video share its URL
                entry.video = on_youtube(url) or url
        if not sample.media:
            cause = meta.get("error_message") or meta.get("status") or _APART
            raise RowError(Reason.MISSING, f"the sample has no media ({str(cause)[:200]})")
        entry.path, entry.member = sample.media.require()
        if sample.has_series and sample.texts and not choice.forced:
            raise RowError(Reason.UNSUPPORTED, _SERIES)
        if is_exact or not choice.names_captions:
            if not ((found := _caption_files(sample, choice)) or notes):
                advice = "" if is_exact else f", or a .json ({_APART})"
                raise RowError(Reason.EMPTY_CAPTION, f"it does not have {_wanted(choice)} beside it{advice}")
            if len(found) > 1:
                raise malformed(f"it has subtitles in {found[0].name} and {found[1].name}: pass --language")
            entry.caption = meta.pop("caption", None)
            for file in found:
                text, entry.place = file.text(choice.encoding), prefix + file.name
                if file.kind in SUBTITLES or choice.reader == "subtitles":
                    yield from read_cues(text, entry, choice.options)
                    return
                entry.caption = text or entry.caption or text
        if not entry.caption and (code := notes.get(".cls", "").strip()):
            meta.setdefault("label", code)
        entry.extra = meta
    except RowError as error:
        entry.error = error
    except (UsageError, MediaError) as error:  # one text that cannot be read does not stop the rest
        entry.error = RowError(getattr(error, "reason", Reason.UNREADABLE), str(error))
    yield entry


def _without_other_texts(entries: Iterator[Entry], choice: Choice) -> Iterator[Entry]:
    """Detectors keep their boxes in `.txt` files too, and transcribers their timed lines."""
    while block := list(islice(entries, _FILES_COMPARED)):
        texts = [one for one in block if suffix(one.place) in CAPTIONS and str(one.caption or "").strip()]
        doubts = list(filter(None, map(about_text, texts)))
        is_usual = 2 * len(doubts) > len(texts)
        if is_usual and not (choice.forced or choice.options.uncaptioned):
            raise UsageError(f"{doubts[0]} --uncaptioned to skip them, or --layout folder for captions")
        for entry in texts if doubts else ():
            # Among captions, a lone line that starts with numbers is one too.
            doubt = re.search(r"\d\s*-->|\n", str(entry.caption).strip()) and about_text(entry)
            if choice.options.uncaptioned and (is_usual or doubt):
                entry.caption = None
            elif doubt and not choice.forced:
                entry.error = malformed(f"{doubt} --uncaptioned to skip it, or --layout folder for a caption")
        yield from block


def about_text(entry: Entry) -> str | None:
    lines = [line.strip()[:500] for line in str(entry.caption).strip()[:5000].split("\n") if line.strip()]
    if all(map(_BOX.fullmatch, lines[:5])):
        return f"{entry.place} holds numbers, such as boxes: pass"
    if suffix(entry.member.name if entry.member else entry.source) not in VIDEO_SUFFIXES:
        return None
    if any("-->" in line for line in lines) or 2 * sum(map(bool, map(TIMED_LINE.match, lines))) > len(lines):
        return f"{entry.place} holds times: pass --layout subtitles for a clip of each span,"
    has_starts = 2 * sum(map(bool, map(_AT_A_TIME.match, lines))) >= len(lines) > 1
    return f"{entry.place} holds times: pass" if has_starts else None


def _with_fields(
    entries: Iterator[Entry], name: str, choice: Choice, classes: dict[str, str], has_lines: bool
) -> Iterator[Entry]:
    """An entry for each caption in a `.json`. The first show whether the fields that were named are there."""
    layout = choice.named_layout("tars")
    named, is_named = Captions(layout.caption, layout.template), bool(layout.caption or layout.template)
    first = list(islice(entries, ROWS_CHECKED))
    rows = [entry.extra for entry in first if entry.extra is not None]
    named.require_in(rows, f"the JSON in {name}")
    if not classes and (doubt := about_codes(name, layout, [row.get("label") for row in rows])):
        raise UsageError(doubt)
    has_text = any(entry.caption or any(map(_CAPTION_FIELD.fullmatch, entry.extra or ())) for entry in first)
    if not (is_named or has_text or choice.options.uncaptioned) and any("label" in row for row in rows):
        raise UsageError(f'{name} has only classes: pass --caption-template "a photo of {{label}}"')
    for entry in chain(first, entries):
        captions, cells = [entry.caption], entry.extra or {}
        codes = str(cells.get("label", "")).split() if classes else []
        if codes and all(map(CLASS_CODE.fullmatch, codes)):
            cells["label"] = ", ".join(filter(None, map(classes.get, map(class_code, codes))))
        if entry.extra is not None and (is_named or entry.caption is None):
            fields = list(filter(_CAPTION_FIELD.fullmatch, cells))  # PE-Video has `human_caption`
            try:
                captions = (named if is_named else Captions(fields)).take(cells)
            except RowError as error:
                entry.error = error
        elif has_lines and isinstance(entry.caption, str):
            captions = list(filter(str.strip, entry.caption.split("\n")))
        for field, cell in cells.items() if len(captions) > 1 and not layout.whole else ():
            is_timed = isinstance(cell, list) and len(cell) == len(captions) and all(map(as_span, cell))
            if is_timed and is_video_name(entry.place) and not says(field, "no_time"):
                raise UsageError(
                    f"{entry.place} has a span in {field!r} for each caption, and samples in tars are not "
                    "cut: list the spans in a table, with the tars as its --media-root, or pass --whole"
                )
        yield from (replace(entry, caption=caption) for caption in captions or [None])
