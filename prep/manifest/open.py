"""Deciding what a source is. The first of `_PROBES` that can read it does."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from prep.errors import UsageError
from prep.manifest.columns import fit_layout
from prep.manifest.entries import Reader, passed_over
from prep.manifest.folders.classes import read_classes
from prep.manifest.folders.sidecars import read_sidecars, read_subtitle_file
from prep.manifest.folders.subtitles import SUBTITLE_SUFFIXES
from prep.manifest.folders.tables import Tables, is_table
from prep.manifest.folders.tars import has_captions, read_tars, refuse_own_shards
from prep.manifest.layouts import Choice
from prep.manifest.locating import MediaRoot
from prep.manifest.manifest import Manifest
from prep.manifest.options import ManifestOptions
from prep.media.archives import is_archive
from prep.media.files import MEDIA_SUFFIXES, is_folder, open_stored, reading, suffix
from prep.media.finding import expand, files_near, folder_of, is_glob, unread_archive, without_query
from prep.media.listing import children
from prep.media.locations import absolute, is_url
from prep.media.stream import COMPRESSED_ENDINGS

_TEMPLATE = 'If there is a folder for each class, pass --caption-template "a video of {label}"'
# The options that only some readers have a use for.
_READERS_OF = {
    "caption_column": "table tars",
    "caption_template": "table tars classes frames",
    "class_names": "table tars classes frames",
    "label_levels": "classes frames",
    "frame_rate": "table classes frames",
    "merge_cues": "folder subtitles",
    "language": "folder subtitles",
    "time_rate": "table",
} | {f"{role}_column": "table" for role in ("media", "start", "end", "duration", "span")}


def open_manifest(source: Any, options: ManifestOptions) -> Manifest:
    """Recognise a file, a folder, a glob or a program's rows. Wrong columns and options are raised here."""
    choice = Choice(options)
    if isinstance(source, str | os.PathLike):
        found = _Source(absolute(source), choice)
        name, root, reader = without_query(found.location).rpartition("/")[2], found.root, found.read()
    else:
        from prep.manifest.formats.objects import NAME, GivenRows  # it imports Pillow

        name, root, rows = NAME, _media_root(options, os.getcwd()), GivenRows(source, choice)
        reader = replace(fit_layout(rows.table, name, choice, root), given=rows.read)
    for option, readers in _READERS_OF.items():
        if getattr(options, option) is not None and reader.layout.reader not in readers.split():
            flag = f"--{option.replace('_', '-')}"
            raise UsageError(f"{flag} has no effect on {name}, whose layout is {reader.layout.name}")
    return Manifest(name, reader, root, choice)


def _media_root(options: ManifestOptions, default: str) -> MediaRoot:
    root = MediaRoot(location := absolute(options.media_root or default))
    if not options.media_root:
        return root
    if is_glob(location):
        if not root.archives and not expand(location):
            raise UsageError(f"--media-root {options.media_root} matches nothing")
    elif not is_url(location) and not (os.path.exists if is_archive(location) else os.path.isdir)(location):
        raise UsageError(f"--media-root {options.media_root} is not a folder, a zip or a tar")
    return root


class _Source:
    """A folder, or else the `names` in a folder that a path or a glob stands for."""

    def __init__(self, location: str, choice: Choice) -> None:
        self.location, self.choice, self.names = location, choice, list[str]()
        self.no_table: UsageError | None = None  # why a folder's likeliest file is not its table
        self.no_sidecars: UsageError | None = None
        self.folder = root = location
        if is_glob(location):
            self.folder = folder_of(location)
            self.names = [match[len(self.folder.rstrip("/")) + 1 :] for match in expand(location)]
            if not self.names:
                raise UsageError(f"{location} does not exist, and matches no file")
            root = location if is_archive(location) else self.folder
        elif not is_folder(location):
            if unread := unread_archive(location):
                raise UsageError(unread)
            self.folder = without_query(location).rpartition("/")[0]
            self.names = [location[len(self.folder) + 1 :]]
            root = location if is_archive(location) and suffix(location) != ".tar" else self.folder or "/"
        self.root = _media_root(choice.options, root)
        is_packed = all(map(is_archive, self.names)) or choice.reader == "tars"
        self.kind = "folder" if not self.names else "archives" if is_packed else "files"
        if self.kind == "folder" and self.root.location != location:
            self.kind = "tables"  # the media are elsewhere
        self.has_templates = bool(choice.named_layout("classes").template)

    def read(self) -> Reader:
        for kinds, readers, probe in _PROBES:
            is_for_it = self.kind in kinds.split() and (self.choice.reader or "any") in readers.split()
            if is_for_it and (reader := probe(self)):
                return reader
        unread = unread_archive(self.location)
        raise UsageError(self._refusal() + (f". {unread}" if unread else ""))

    def _refusal(self) -> str:
        location, forced = self.location, self.choice.forced
        if self.kind == "archives":
            with reading(location):
                open_stored(f"{self.folder}/{self.names[0]}").close()  # it may not even be there
        is_plain = self.kind == "folder" and not (forced or self.has_templates)
        if self.kind == "archives" or (is_plain and self.root.archives and not self.no_table):
            return (
                f"no captions were found for what is packed in {location}: give the annotation file, with "
                f"--media-root {location}, or pass --uncaptioned. {_TEMPLATE}"
            )
        if failure := self.no_table or self.no_sidecars:
            files = self.root.listing.starting("") if is_plain else ()
            has_classes = any("/" in path and suffix(path) in MEDIA_SUFFIXES for path in files)
            return f"{failure}. {_TEMPLATE}" if has_classes else str(failure)
        if self.kind == "tables" and not (forced and forced.reader == "table"):
            return f"--media-root has no effect: the media are those in {location}"
        needed = {"table": "an annotation file", "tars": ".tar files"}.get(
            str(self.choice.reader), "a folder"
        )
        return f"--layout {self.choice.options.layout} needs {needed}, which {location} does not give"

    @cached_property
    def tables(self) -> Tables:
        return Tables(self.folder, self.choice, self.root)

    @cached_property
    def tars(self) -> list[str]:
        def is_tar(name: str) -> bool:
            return name.lower().endswith((".tar", *COMPRESSED_ENDINGS))

        if self.names:
            return self.names if self.choice.reader == "tars" or all(map(is_tar, self.names)) else []
        return [tar[len(self.folder) + 1 :] for tar in files_near(self.folder, is_tar)]


def _subtitle_file(source: _Source) -> Reader | None:
    name, *others = source.names
    if others or not (source.choice.reader or suffix(name) in SUBTITLE_SUFFIXES):
        return None
    return read_subtitle_file(f"{source.folder}/{name}", name, source.root, source.choice)


def _table_files(source: _Source) -> Reader:
    if not is_glob(source.location):
        return source.tables.one(source.names[0])
    return source.tables.several(list(filter(is_table, source.names)) or source.names)


def _sidecars(source: _Source, may_be_bare: bool = False) -> Reader | None:
    if source.has_templates and not source.choice.forced:
        return None
    try:
        return read_sidecars(source.root, source.choice, may_be_bare)
    except UsageError as error:
        source.no_sidecars = error
        return None


def _own_dataset(source: _Source) -> None:
    shards = children(f"{source.folder}/shards") if ("shards", True) in children(source.folder) else ()
    if tar := min((name for name, _ in shards if suffix(name) == ".tar"), default=None):
        refuse_own_shards(f"{source.folder}/shards/{tar}")


def _tars(source: _Source, are_plain: bool, unseen: bool = False) -> Reader | None:
    """Tars of samples. In a folder, those at its top come before those below."""
    tars = source.tars
    if not source.names:
        tars = [tar for tar in tars if "/" not in tar] or tars
        tars = [tar for tar in tars if (suffix(tar) == ".tar") == are_plain]
    if unseen and (source.no_table or source.has_templates or not all(suffix(tar) == ".tar" for tar in tars)):
        return None
    if not tars or not (unseen or source.choice.forced or has_captions(f"{source.folder}/{tars[0]}")):
        return None
    unread = [f"{source.folder}/{tar}" for tar in sorted(set(source.tars) - set(tars))]
    return replace(read_tars(source.folder, tars, source.choice), warning=passed_over(unread))


def _table_in_folder(source: _Source) -> Reader | None:
    if isinstance(found := source.tables.find(), UsageError):
        source.no_table = found
    return found if isinstance(found, Reader) else None


def _classes(source: _Source) -> Reader | None:
    is_bare = source.choice.options.uncaptioned and (source.names or source.root.archives)
    if not (source.choice.forced or source.has_templates or is_bare):
        return None
    try:
        return read_classes(MediaRoot(source.location) if source.names else source.root, source.choice)
    except UsageError:
        if not source.no_table:
            raise
        return None


def _unpacked_tars(source: _Source) -> Reader | None:
    """Media with a `.json` each."""
    parent, _, name = source.location.rpartition("/")
    if source.choice.forced or not source.has_templates:
        return read_tars(parent, [name], source.choice) if has_captions(source.location) else None
    return None


def _bare_media(source: _Source) -> Reader | None:
    return _sidecars(source, may_be_bare=True) if source.choice.options.uncaptioned else None


# The kinds of source that a probe is for, the readers of `--layout` that allow it, and the probe.
_PROBES: list[tuple[str, str, Callable[[_Source], Reader | None]]] = [
    ("files", "any subtitles", _subtitle_file),
    ("files", "any table frames", _table_files),
    ("folder tables", "any table", lambda source: source.tables.metadata()),
    ("folder", "any folder subtitles", _sidecars),
    ("folder tables", "any table folder subtitles tars", _own_dataset),
    # img2dataset leaves tables beside its tars, so those come first. Looking into a tar.gz is a second read.
    ("folder archives", "any tars", lambda source: _tars(source, are_plain=True)),
    ("folder tables", "any table", _table_in_folder),
    ("folder", "any tars", lambda source: _tars(source, are_plain=False)),
    ("folder", "any tars", _unpacked_tars),
    ("folder archives", "any classes frames", _classes),
    ("folder", "any folder", _bare_media),
    ("folder archives", "any", lambda source: _tars(source, are_plain=True, unseen=True)),
]
