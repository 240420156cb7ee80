"""A folder for each class, loose or in archives, as UCF101 and Kinetics have."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby, islice

from prep.errors import Reason, UsageError
from prep.manifest.archives import without_ending
from prep.manifest.captions import Captions, class_words
from prep.manifest.entries import Entry, Reader, RowError, passed_over
from prep.manifest.files import MEDIA_SUFFIXES, suffix
from prep.manifest.locating import MediaRoot
from prep.manifest.options import ManifestOptions
from prep.manifest.splits import SPLIT_WORD, split_name
from prep.manifest.spool import Extent, Spool
from prep.media.ref import MediaRef
from prep.values import VIDEO_SUFFIXES

_NO_CLASS = re.compile(rf"{SPLIT_WORD.pattern}\W?\d*|(video|image|img|clip)s?|data|media", re.IGNORECASE)


def read_classes(root: MediaRoot, options: ManifestOptions) -> Reader:
    captions = Captions([], options.templates or ["{label}"])
    captions.require_in([{"label": "", "folder": ""}], "a folder of classes")
    found, unread = _files(root)
    files = Spool().add(json.dumps([*names, *media.stored()]).encode() + b"\n" for *names, media in found)
    entries = partial(_entries, files, root, captions, options.layout == "classes")
    if not any(entry.caption for entry in entries()):
        causes = "".join(f"; {archive}: {error}" for archive, error in root.archives.problems.items())
        if not causes and len(root.archives.locations) > 1:
            causes = ". If each archive is a class, pass --layout classes"
        raise UsageError(f"{root.location} has no folders of videos or images to take labels from{causes}")
    folders = (entry.extra["folder"] for entry in entries() if entry.extra)
    if options.layout != "classes" and all(map(_NO_CLASS.fullmatch, folders)):
        example = next(entry.source for entry in entries() if entry.extra)
        raise UsageError(
            f"the folders in {root.location} are not named after classes, as {example} shows: give the table "
            "that has the labels, or pass --layout classes to take those names all the same"
        )
    columns = {"split": "the folder's name"} if any(entry.split for entry in entries()) else {}
    return Reader(
        "classes",
        entries,
        lambda: (ascii(entry.source).encode() for entry in entries()),
        columns,
        warning=passed_over(unread),
    )


def _files(root: MediaRoot) -> tuple[Iterator[tuple[str, str, MediaRef]], list[str]]:
    """Loose files, or else the archives' members, and what is passed over.

    A single folder beside archives is not a class.
    """
    folders = (folder for path in _loose(root) if (folder := path.rpartition("/")[0]))
    first = [root.join(folder) for folder, _ in islice(groupby(folders), 2)]
    if root.archives and len(first) < 2:
        return root.archives.sorted_members(), first
    return (("", path, MediaRef(root.join(path))) for path in _loose(root)), root.archives.locations


def _loose(root: MediaRoot) -> Iterator[str]:
    for path in root.listing.starting(""):
        if suffix(path) in MEDIA_SUFFIXES:
            stem = path.rpartition(".")[0]
            beside = (
                other for other in root.listing.starting(f"{stem}.") if other.rpartition(".")[0] == stem
            )
            # A picture with a video's name is its thumbnail.
            if suffix(path) in VIDEO_SUFFIXES or not any(suffix(other) in VIDEO_SUFFIXES for other in beside):
                yield path


def _entries(
    files: Extent, root: MediaRoot, captions: Captions, archives_are_classes: bool
) -> Iterator[Entry]:
    for line in files.lines():
        archive, path, *stored = json.loads(line)
        media, folders = MediaRef.restore(*stored), path.split("/")[:-1]
        split = next(filter(SPLIT_WORD.fullmatch, folders[:-1]), None)
        if archive and archives_are_classes and not folders:
            archive, _, name = archive.rpartition("/")
            folders = [without_ending(name)]
        split = split or _split_of(archive)
        entry = Entry(path, path, split=split, path=media.location, member=media.member)
        if folders:
            entry.extra = {"label": class_words(folders[-1]), "folder": folders[-1]}
            yield from (replace(entry, caption=caption) for caption in captions.take(entry.extra) or [None])
        else:
            yield replace(entry, error=RowError(Reason.EMPTY_CAPTION, "it is not in the folder of a class"))
    for archive, error in root.archives.problems.items():
        yield Entry(archive, archive.rpartition("/")[2], error=RowError(error.reason, error.message))


def _split_of(archive: str) -> str | None:
    """That of `train.zip` or `val/0.tar`. `train_val.zip` is in neither."""
    words = set(map(split_name, SPLIT_WORD.findall(archive)))
    return words.pop() if len(words) == 1 else None
