"""Choosing the reader for a source."""

import os
from dataclasses import replace
from typing import Any

from prep.errors import UsageError
from prep.manifest.entries import Reader, passed_over
from prep.manifest.files import MEDIA_SUFFIXES, is_folder, open_stored, reading, suffix
from prep.manifest.finding import (
    expand,
    files_near,
    folder_of,
    is_archive,
    is_glob,
    unread_archive,
    without_query,
)
from prep.manifest.folders.classes import read_classes
from prep.manifest.folders.metadata import read_metadata
from prep.manifest.folders.sidecars import read_sidecars, read_subtitle_file
from prep.manifest.folders.subtitles import SUBTITLE_SUFFIXES
from prep.manifest.folders.tables import find_table, is_table, read_tables
from prep.manifest.folders.tars import has_captions, read_tars, refuse_own_shards
from prep.manifest.listing import children
from prep.manifest.locating import MediaRoot
from prep.manifest.manifest import Manifest
from prep.manifest.options import FOLDER_LAYOUTS, ManifestOptions
from prep.manifest.tabular import read_rows, read_table
from prep.media.locations import absolute, is_url
from prep.media.stream import COMPRESSED_ENDINGS

_TEMPLATE = '--caption-template "a video of {label}"'


def open_manifest(source: Any, options: ManifestOptions) -> Manifest:
    """Recognise a file, a folder, a glob or a program's rows. Wrong columns and options are raised here."""
    if not isinstance(source, str | os.PathLike):
        from prep.manifest.formats.objects import NAME, GivenRows  # it imports Pillow

        root, rows = _media_root(options, os.getcwd()), GivenRows(source, options)
        name, reader = NAME, replace(read_rows(rows.table, NAME, options), given=rows.read)
    else:
        location = absolute(source)
        parent, _, name = without_query(location).rpartition("/")
        if is_glob(location):
            root = _media_root(options, location if is_archive(location) else folder_of(location))
            reader = _read_glob(location, root, options)
        elif is_folder(location):
            root = _media_root(options, location)
            try:
                reader = _read_folder(location, root, options)
            except UsageError as error:
                if unread := unread_archive(location):
                    raise UsageError(f"{error}. {unread}") from None
                raise
        elif unread := unread_archive(location):
            raise UsageError(unread)
        else:
            is_packed = is_archive(location) and suffix(location) != ".tar"
            root = _media_root(options, location if is_packed else parent or "/")
            reader = _read_file(location, root, options)
    _refuse_idle_options(name, reader, options)
    return Manifest(name, reader, root, options)


def _media_root(options: ManifestOptions, default: str) -> MediaRoot:
    root = MediaRoot(absolute(options.media_root or default))
    if not options.media_root:
        return root
    if is_glob(location := root.location):
        if not root.archives and not expand(location):
            raise UsageError(f"--media-root {options.media_root} matches nothing")
    elif not (
        is_url(location) or os.path.isdir(location) or (is_archive(location) and os.path.exists(location))
    ):
        raise UsageError(f"--media-root {options.media_root} is not a folder, a zip or a tar")
    return root


def _read_file(location: str, root: MediaRoot, options: ManifestOptions) -> Reader:
    layout, (folder, _, name) = options.layout, location.rpartition("/")
    if layout == "tars" or is_archive(location):
        return _read_archives(location, folder, [name], options)
    if layout == "subtitles" or (layout is None and suffix(name) in SUBTITLE_SUFFIXES):
        return read_subtitle_file(location, name, root, options)
    if layout in FOLDER_LAYOUTS:
        raise UsageError(f"--layout {layout} needs a folder, and {location} is not one")
    return read_table(location, without_query(location).rpartition("/")[2], options)


def _read_glob(pattern: str, root: MediaRoot, options: ManifestOptions) -> Reader:
    folder = folder_of(pattern)
    names = [match[len(folder.rstrip("/")) + 1 :] for match in expand(pattern)]
    if not names:
        raise UsageError(f"{pattern} does not exist, and matches no file")
    if all(map(is_archive, names)):
        return _read_archives(pattern, folder, names, options)
    return read_tables(folder, list(filter(is_table, names)) or names, options)


def _read_archives(source: str, folder: str, names: list[str], options: ManifestOptions) -> Reader:
    """Archives without a table: tars of samples, or folders of classes."""
    are_samples = options.layout == "tars" or (
        all(map(_is_tar, names)) and has_captions(f"{folder}/{names[0]}")
    )
    if options.layout == "classes" or (options.templates and not are_samples):
        return read_classes(MediaRoot(source), options)
    if are_samples or all(suffix(name) == ".tar" for name in names):
        return read_tars(folder, names, options)
    with reading(source), open_stored(f"{folder}/{names[0]}"):
        raise UsageError(
            f"{names[0]} is an archive, and no captions were found for it: give the annotation file, with "
            f"--media-root {source}. If it has a folder for each class, pass {_TEMPLATE}"
        )


def _read_folder(location: str, root: MediaRoot, options: ManifestOptions) -> Reader:
    layout = options.layout
    if layout not in FOLDER_LAYOUTS and (reader := read_metadata(location, options)):
        return reader
    is_own_root, failure = root.location == location, None
    if layout in FOLDER_LAYOUTS and not is_own_root:
        raise UsageError(f"--media-root has no effect: the media are those in {location}")
    if layout == "classes":
        return read_classes(root, options)
    if is_own_root and layout in (None, "folder", "subtitles") and not options.templates:
        try:
            return read_sidecars(root, options)
        except UsageError as error:
            failure = error
    _refuse_own_dataset(location)
    if layout in ("folder", "subtitles") and failure:
        raise failure
    below = [tar[len(location) + 1 :] for tar in files_near(location, _is_tar)]
    tars = [tar for tar in below if "/" not in tar] or below
    if layout == "tars" and not tars:
        raise UsageError(f"{location} holds no .tar files")
    # img2dataset leaves tables beside its tars, so those come first. Looking into a tar.gz is a second read.
    plain, packed = ([tar for tar in tars if (suffix(tar) == ".tar") == kind] for kind in (True, False))
    may_be_samples = is_own_root and not layout
    if layout == "tars" or (may_be_samples and plain and has_captions(f"{location}/{plain[0]}")):
        unread = [f"{location}/{tar}" for tar in sorted(set(below) - set(plain or packed))]
        return replace(read_tars(location, plain or packed, options), warning=passed_over(unread))
    table = find_table(location, options)
    if isinstance(table, Reader):
        return table
    if may_be_samples and packed and has_captions(f"{location}/{packed[0]}"):
        return read_tars(location, packed, options)
    if layout or not is_own_root:
        raise table or UsageError(
            f"--layout {layout} needs an annotation file, and {location} is a folder without one"
            if layout
            else f"--media-root has no effect: the media are those in {location}"
        )
    if options.templates:
        try:
            return read_classes(root, options)
        except UsageError as error:
            raise table or error from None
    if plain and not table:
        return read_tars(location, plain, options)
    if root.archives and not table:
        failure = UsageError(
            f"{location} holds archives but no annotation table: give that, with --media-root {location}"
        )
    has_classes = any("/" in path and suffix(path) in MEDIA_SUFFIXES for path in root.listing.starting(""))
    may_be_classes = has_classes or (bool(root.archives) and not table)
    hint = f". If there is a folder for each class, pass {_TEMPLATE}" * may_be_classes
    raise UsageError(f"{table or failure}{hint}")


def _is_tar(name: str) -> bool:
    return name.lower().endswith((".tar", *COMPRESSED_ENDINGS))


def _tars_in(folder: str) -> list[str]:
    return sorted(f"{folder}/{name}" for name, _ in children(folder) if suffix(name) == ".tar")


def _refuse_own_dataset(folder: str) -> None:
    for tar in _tars_in(f"{folder}/shards")[:1] if ("shards", True) in children(folder) else []:
        refuse_own_shards(tar)


def _refuse_idle_options(name: str, reader: Reader, options: ManifestOptions) -> None:
    idle = []
    if reader.layout in FOLDER_LAYOUTS:
        idle += [f"--{role}-column" for role in options.columns if role != "caption"]
        idle += ["--caption-column"] * (options.caption_column is not None and reader.layout != "tars")
        idle += ["--caption-template"] * (
            bool(options.templates) and reader.layout in ("folder", "subtitles")
        )
    if reader.layout not in ("folder", "subtitles"):
        idle += ["--merge-cues"] * (options.merge_cues is not None) + ["--language"] * bool(options.language)
    if idle:
        raise UsageError(f"{idle[0]} has no effect on {name}, whose layout is {reader.layout}")
