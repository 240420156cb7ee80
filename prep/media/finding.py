"""Finding a dataset's few large files, its tables and archives, without listing all of its media."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from prep.errors import UsageError
from prep.media.archives import is_archive
from prep.media.files import is_folder, reading
from prep.media.listing import children
from prep.media.locations import filesystem, is_http, is_url
from prep.media.pieces import split_piece
from prep.media.store import Store

_UNREAD_ENDINGS = (".rar", ".7z", ".tar.zst", ".tar.lz4")
_DEPTH = 2
_MOST_FOLDERS = 64  # a level with more holds classes or pages of media
_OUR_FOLDERS = ({("plan", True), ("receipts", True)}, {("shards", True), ("indexes", True)})
_MOST_NAMES = 100_000  # that braces may stand for
# Tables are kept in folders of these names, below the folder that holds the archives.
_TABLE_FOLDERS = frozenset({"annotations", "data", "metadata", "raw_data", "test", "train", "val"})


def is_glob(location: str) -> bool:
    """A name that exists is taken as it is, whatever its characters."""
    if _wildcard(location) is None:
        return False
    with reading(location):
        return is_http(location) or not Store(location).exists("")


def folder_of(root: str) -> str:
    """The folder that a media root is, or that its archive or all its glob's matches are in."""
    if is_glob(root):
        root = root[: _wildcard(root)]
    elif not is_archive(root) or os.path.isdir(root):
        return root
    return without_query(root).rpartition("/")[0] or "/"


def expand(pattern: str) -> list[str]:
    """What a glob matches, in order. Braces need no listing, so they work on any web server."""
    from braceexpand import braceexpand  # most builds have no glob

    found: dict[str, None] = {}
    try:
        for count, one in enumerate(braceexpand(pattern, escape=False)):
            if count == _MOST_NAMES:
                raise UsageError(f"{pattern} stands for more than {_MOST_NAMES:,} names")
            found |= dict.fromkeys(sorted(_matches(one)))
    except UsageError:
        raise
    except ValueError:
        raise UsageError(f"{pattern} does not exist, and its braces do not pair up") from None
    return list(found)


def _matches(pattern: str) -> list[str]:
    if not is_url(pattern):
        return glob.glob(pattern, recursive=True)
    if _wildcard(pattern) is None:
        return [pattern]
    if is_http(pattern):
        raise UsageError(
            f"a web server has no listing for {pattern}: name the files, as in part_{{0..9}}.zip"
        )
    folder = folder_of(pattern)
    (store, path), inside = filesystem(pattern), filesystem(folder)[1].rstrip("/")
    with reading(pattern):
        return [folder + match.removeprefix(inside) for match in store.glob(path)]


def files_near(folder: str, wanted: Callable[[str], bool], depth: int = _DEPTH) -> Iterator[str]:
    """The wanted files in a folder and the first levels below it. Datasets that prep built are left out."""
    level = [folder.rstrip("/")]
    for _ in range(depth + 1):
        below = []
        for parent in level:
            if not is_url(parent) and not os.access(parent or "/", os.R_OK | os.X_OK):
                continue
            kept = sorted(each for each in children(parent or "/") if each[1] or wanted(each[0]))
            if not any(marks <= set(kept) for marks in _OUR_FOLDERS):
                yield from (f"{parent}/{name}" for name, is_subfolder in kept if not is_subfolder)
                below += [f"{parent}/{name}" for name, is_subfolder in kept if is_subfolder]
        level = below if len(below) <= _MOST_FOLDERS else []


def find_archives(root: str) -> list[str]:
    """The archives of a media root. One in pieces is named by its first piece."""
    if is_glob(root):
        found = [
            file
            for match in expand(root)
            for file in (
                [match] if is_archive(match) else files_near(match, is_archive) if is_folder(match) else []
            )
        ]
    elif folder_of(root) != root:
        found = [root]
    else:
        found = list(files_near(root, is_archive))
        while (
            not found and root.rpartition("/")[2] in _TABLE_FOLDERS and root.count("/") > 1 + 2 * is_url(root)
        ):
            root = root.rpartition("/")[0]
            found = list(files_near(root, is_archive, depth=0))
    return _first_pieces(found)


def unread_archive(location: str) -> str | None:
    """What to say when this is an archive that cannot be read, or a folder with one."""

    def is_unread(name: str) -> bool:
        return without_query(name).lower().endswith(_UNREAD_ENDINGS)

    with suppress(UsageError):
        near = files_near(location, is_unread) if is_folder(location) else filter(is_unread, [location])
        if found := next(near, None):
            return f"{without_query(found)} is an archive of a kind that prep does not read: unpack it"
    return None


def _first_pieces(files: Iterable[str]) -> list[str]:
    first: dict[str, str] = {}
    for file in sorted(files):
        first.setdefault((split_piece(file) or (file,))[0], file)
    return list(first.values())


def without_query(location: str) -> str:
    return location.partition("?")[0] if is_http(location) else location


def _wildcard(location: str) -> int | None:
    """Where its first wildcard is."""
    match = re.search(r"[*{]" if is_http(location) else r"[*?\[{]", without_query(location))
    return match.start() if match else None
