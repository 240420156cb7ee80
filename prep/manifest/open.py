"""Deciding what a source is. The first of `_PROBES` that can read it does."""

import os
import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

from prep.errors import UsageError
from prep.manifest.columns import fit_layout
from prep.manifest.entries import Reader
from prep.manifest.folders.classes import read_classes
from prep.manifest.folders.samples import read_archives, read_folder, read_subtitle_file
from prep.manifest.folders.sidecars import NOTES, SUBTITLES, TEXTS, has_captions
from prep.manifest.folders.tables import Tables, is_table
from prep.manifest.layouts import Choice, shipped
from prep.manifest.locating import MediaRoot
from prep.manifest.manifest import Manifest
from prep.manifest.options import ManifestOptions
from prep.media.archives import is_archive
from prep.media.files import MEDIA_SUFFIXES, is_folder, open_stored, reading, suffix
from prep.media.finding import expand, files_near, folder_of, is_glob, unread_archive, without_query
from prep.media.listing import children
from prep.media.locations import absolute, is_url
from prep.media.stream import COMPRESSED_ENDINGS

_TEMPLATE = 'If there is a folder for each class, pass --caption-template "a photo of {label}" or the like'
_ENDINGS = (".tar", *COMPRESSED_ENDINGS, ".zip")


def open_manifest(source: Any, options: ManifestOptions) -> Manifest:
    """Recognise a file, a folder, a glob or a program's rows. Wrong columns and options are raised here."""
    choice = Choice(options)
    if isinstance(source, str | os.PathLike):
        found = _Source(absolute(source), choice)
        name, root, reader = without_query(found.location).rpartition("/")[2], found.root, found.read()
        reader = replace(reader, given=root.clips.read) if reader.layout.reader == "table" else reader
    else:
        from prep.manifest.formats.objects import NAME, GivenRows  # it imports Pillow

        name, root, rows = NAME, _media_root(options, os.getcwd()), GivenRows(source, choice)
        reader = replace(fit_layout(rows.table, name, choice, root), given=rows.read)
    others = {one for layout in shipped().values() for one in layout.takes}
    for option in sorted(others.difference(shipped()[reader.layout.reader].takes)):
        if getattr(options, option) is not None:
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
        self.tables = Tables(self.folder, choice, self.root)
        is_packed = all(map(is_archive, self.names)) or choice.reader == "tars"
        self.kind = "folder" if not self.names else "archives" if is_packed else "files"
        if self.kind == "folder" and self.root.location != location:
            self.kind = "tables"  # the media are elsewhere

    def read(self) -> Reader:
        for kinds, readers, probe in _PROBES:
            is_for_it = self.kind in kinds.split() and (self.choice.reader or "any") in readers.split()
            if is_for_it and (reader := probe(self)):
                return reader
        raise UsageError(". ".join(filter(None, [self._refusal(), unread_archive(self.location)])))

    def _refusal(self) -> str:
        location, reader = self.location, self.choice.reader
        if self.kind == "archives":
            with reading(location):
                open_stored(f"{self.folder}/{self.names[0]}").close()  # it may not even be there
        is_plain = self.kind == "folder" and not (reader or self.choice.has_templates)
        if self.kind == "archives" or (is_plain and self.root.archives and not self.no_table):
            return (
                f"no captions were found for what is packed in {location}: give the annotation file, with "
                f"--media-root {location}, or pass --uncaptioned. {_TEMPLATE}"
            )
        if failure := self.no_table or self.no_sidecars:
            files = self.root.listing.starting("") if is_plain else ()
            has_classes = any("/" in path and suffix(path) in MEDIA_SUFFIXES for path in files)
            return f"{failure}. {_TEMPLATE}" if has_classes else str(failure)
        if self.kind == "tables" and reader != "table":
            return f"--media-root has no effect: the media are those in {location}"
        needed = {"table": "an annotation file", "tars": ".tar files"}.get(str(reader), "a folder")
        return f"--layout {self.choice.options.layout} needs {needed}, which {location} does not give"

    def subtitle_file(self) -> Reader | None:
        if len(self.names) == 1 and (self.choice.reader or suffix(self.names[0]) in SUBTITLES):
            return read_subtitle_file(f"{self.folder}/{self.names[0]}", self.root, self.choice)
        return None

    def table_files(self) -> Reader:
        if not is_glob(self.location):
            return self.tables.one(self.names[0])
        return self.tables.several(list(filter(is_table, self.names)) or self.names)

    def sidecars(self, may_be_bare: bool = False) -> Reader | None:
        try:
            if self.choice.forced or not self.choice.has_templates:
                return read_folder(self.root, self.choice, may_be_bare and self.choice.options.uncaptioned)
        except UsageError as error:
            self.no_sidecars = error
        return None

    def own_dataset(self) -> None:
        if ("shards", True) in children(self.folder):
            for tar in islice(files_near(f"{self.folder}/shards", is_archive, depth=0), 1):
                has_captions(tar)  # which refuses a shard of ours

    def archives(self, endings: tuple[str, ...], unseen: bool = False) -> Reader | None:
        """Archives of samples. In a folder, those at its top come before those below."""
        choice, names = self.choice, self._archives
        own = [name for name in names if name.lower().endswith(endings)]
        if not self.names:
            top = any("/" not in name and suffix(name) != ".zip" for name in names)
            own = [name for name in own if not (top and "/" in name)]
            names = [name for name in own if suffix(name) != ".zip"] or own
        if not names or (self.names and own != names and not choice.forced):
            return None
        # A template is for class folders, unless tars have notes to fill it from.
        kinds = NOTES * (suffix(names[0]) != ".zip") if choice.has_templates else TEXTS
        is_taken = not (self.no_table or choice.has_templates) if unseen else choice.forced
        if not (is_taken or (kinds and has_captions(f"{self.folder}/{names[0]}", kinds))):
            return None
        others = (f"{self.folder}/{name}" for name in sorted(set(self._archives) - set(names)))
        if other := next(filter(has_captions, islice(others, 8)), None):
            glob = shlex.quote(f"{self.folder}/{'*/' * names[0].count('/')}*{suffix(names[0])}")
            doubt = f"{other} holds samples too: give a glob of the archives that are meant, such as {glob}"
        return replace(read_archives(self.folder, names, choice), doubt=other and doubt)

    @cached_property
    def _archives(self) -> list[str]:
        near = files_near(self.folder, lambda name: name.lower().endswith(_ENDINGS))
        return self.names or [archive[len(self.folder) + 1 :] for archive in near]

    def table_in_folder(self) -> Reader | None:
        if isinstance(found := self.tables.find(), UsageError):
            self.no_table = found
        return found if isinstance(found, Reader) else None

    def unpacked_tars(self) -> Reader | None:
        """Media with a `.json` each."""
        parent, _, name = self.location.rpartition("/")
        if (self.choice.forced or not self.choice.has_templates) and has_captions(self.location, NOTES):
            return read_archives(parent, [name], self.choice)
        return None

    def classes(self) -> Reader | None:
        is_bare = self.choice.options.uncaptioned and (self.names or self.root.archives)
        try:
            if self.choice.forced or self.choice.has_templates or is_bare:
                return read_classes(MediaRoot(self.location) if self.names else self.root, self.choice)
        except UsageError:
            if not self.no_table:
                raise
        return None


# The kinds of source that a probe is for, the readers of `--layout` that allow it, and the probe.
_PROBES: list[tuple[str, str, Callable[[_Source], Reader | None]]] = [
    ("files", "any subtitles", _Source.subtitle_file),
    ("files", "any table frames", _Source.table_files),
    ("folder tables", "any table", lambda source: source.tables.metadata()),
    ("folder", "any folder subtitles", _Source.sidecars),
    ("folder tables", "any table folder subtitles tars", _Source.own_dataset),
    # img2dataset leaves tables beside its tars, so those come first. Looking into a tar.gz is a second read.
    ("folder", "any tars folder subtitles", partial(_Source.archives, endings=(".tar",))),
    ("archives", "any tars folder subtitles", partial(_Source.archives, endings=_ENDINGS)),
    ("folder tables", "any table", _Source.table_in_folder),
    ("folder", "any tars folder subtitles", partial(_Source.archives, endings=_ENDINGS[1:])),
    ("folder", "any tars", _Source.unpacked_tars),
    ("folder archives", "any classes frames", _Source.classes),
    ("folder", "any folder", partial(_Source.sidecars, may_be_bare=True)),
    ("folder archives", "any", partial(_Source.archives, endings=(".tar",), unseen=True)),
]
