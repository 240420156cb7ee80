"""Choosing the reader for a source."""

import os

from prep.errors import UsageError
from prep.manifest.entries import Reader
from prep.manifest.files import is_folder, suffix
from prep.manifest.folders.metadata import read_metadata
from prep.manifest.folders.sidecars import read_sidecars, read_subtitle_file
from prep.manifest.folders.subtitles import SUBTITLE_SUFFIXES
from prep.manifest.folders.tars import read_tars, refuse_own_shards
from prep.manifest.listing import children
from prep.manifest.locating import MediaRoot
from prep.manifest.manifest import Manifest
from prep.manifest.options import FOLDER_LAYOUTS, ManifestOptions
from prep.manifest.tabular import read_table
from prep.media.locations import absolute, is_url


def open_manifest(source: str | os.PathLike[str], options: ManifestOptions) -> Manifest:
    """Recognise a file or a folder. Whatever is wrong with its columns or the options is raised here."""
    location = absolute(source)
    parent, _, name = location.rpartition("/")
    folder = is_folder(location)
    root = MediaRoot(absolute(options.media_root or (location if folder else parent or "/")))
    if options.media_root and not is_url(root.location) and not os.path.isdir(root.location):
        raise UsageError(f"--media-root {options.media_root} is not a folder")
    reader = _read_folder(location, root, options) if folder else _read_file(location, name, root, options)
    _refuse_idle_options(name, reader, options)
    return Manifest(name, reader, root, options)


def _read_file(location: str, name: str, root: MediaRoot, options: ManifestOptions) -> Reader:
    layout = options.layout
    if layout == "tars" or (layout is None and suffix(name) == ".tar"):
        return read_tars([location], options)
    if layout == "subtitles" or (layout is None and suffix(name) in SUBTITLE_SUFFIXES):
        return read_subtitle_file(location, name, root, options)
    if layout == "folder":
        raise UsageError(f"--layout folder needs a folder, and {location} is not one")
    return read_table(location, name, options)


def _read_folder(location: str, root: MediaRoot, options: ManifestOptions) -> Reader:
    if options.layout not in FOLDER_LAYOUTS:
        if reader := read_metadata(location, options):
            return reader
        if options.layout:
            raise UsageError(
                f"--layout {options.layout} needs an annotation file, and {location} is a folder"
            )
    if root.location != location:
        raise UsageError(f"--media-root has no effect: the media are those in {location}")
    tars = _tars_in(location)
    if options.layout != "tars":
        try:
            return read_sidecars(root, options)
        except UsageError:
            _refuse_own_dataset(location)
            if options.layout or not tars:
                raise
    if not tars:
        _refuse_own_dataset(location)
        raise UsageError(f"{location} holds no .tar files")
    return read_tars(tars, options)


def _tars_in(folder: str) -> list[str]:
    return sorted(f"{folder}/{name}" for name, _ in children(folder) if suffix(name) == ".tar")


def _refuse_own_dataset(folder: str) -> None:
    for tar in _tars_in(f"{folder}/shards")[:1] if ("shards", True) in children(folder) else []:
        refuse_own_shards(tar)


def _refuse_idle_options(name: str, reader: Reader, options: ManifestOptions) -> None:
    idle = []
    if reader.layout in FOLDER_LAYOUTS:
        idle += [
            f"--{role}-column" for role in options.columns if (role, reader.layout) != ("caption", "tars")
        ]
    if reader.layout not in ("folder", "subtitles"):
        idle += ["--merge-cues"] * (options.merge_cues is not None) + ["--language"] * bool(options.language)
    if idle:
        raise UsageError(f"{idle[0]} has no effect on {name}, whose layout is {reader.layout}")
