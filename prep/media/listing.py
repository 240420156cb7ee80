"""One listing of everything under a folder, to look names up in."""

import os
import re
import sqlite3
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from prep.media.files import reading
from prep.media.locations import filesystem, is_http, is_url

_YT_DLP_NAME = re.compile(r".* \[([\w.-]+)\]")  # "Title [id]"


class _Database(sqlite3.Connection):
    def __del__(self) -> None:
        self.close()


def database(table: str, rows: Iterable[Sequence[Any]], index: str) -> sqlite3.Connection:
    """A database without a name lives in a temporary file, so millions of rows take no memory."""
    made, name = sqlite3.connect("", check_same_thread=False, factory=_Database), table.split()[0]
    made.execute(f"CREATE TABLE {table}")
    made.executemany(f"INSERT INTO {name} VALUES ({'?, ' * table.count(',')}?)", rows)
    made.execute(f"CREATE INDEX first ON {name} ({index})")
    return made


class Listing:
    """Relative paths of a folder's visible files, in a temporary database: there may be millions.

    Given `only`, it has the files directly in the folder, and those in these subfolders.
    """

    def __init__(self, folder: str, only: list[str] | None = None) -> None:
        # The names are kept as bytes, because a file's name need not be valid UTF-8.
        self._database = database("files (stem, path)", _stems(folder, only), "stem, path")

    def named(self, stem: str) -> list[str]:
        """The files called `stem`, with any extension, in any subfolder."""
        return list(self._paths("SELECT path FROM files WHERE stem = ?", os.fsencode(composed(stem))))

    def beside(self, stem: str) -> list[str]:
        """The files whose path is `stem` and one or more extensions."""
        return list(islice(self.starting(f"{stem}."), 1000))

    def starting(self, prefix: str) -> Iterator[str]:
        """The files whose path starts with `prefix`, in order."""
        self._database.execute("CREATE INDEX IF NOT EXISTS by_path ON files (path)")
        low = os.fsencode(prefix)
        query = "SELECT DISTINCT path FROM files WHERE path >= ? AND path < ? ORDER BY path"
        return self._paths(query, low, low + b"\xff" * 8)

    def _paths(self, query: str, *values: bytes) -> Iterator[str]:
        return (os.fsdecode(path) for (path,) in self._database.execute(query, values))


def composed(name: str) -> str:
    """macOS writes a letter and its accent as two characters, where a table has one."""
    return unicodedata.normalize("NFC", name)


def children(folder: str) -> Iterator[tuple[str, bool]]:
    """Each visible name in a folder, and whether it is a folder itself."""
    if is_http(folder):
        return
    with reading(folder):
        if is_url(folder):
            store, path = filesystem(folder)
            for info in store.ls(path, detail=True):
                name = info["name"].rstrip("/")
                if name != path and not (name := name.rpartition("/")[2]).startswith("."):
                    yield name, info["type"] == "directory"
        else:
            with os.scandir(folder) as entries:
                yield from (
                    (each.name, _is_folder(each)) for each in entries if not each.name.startswith(".")
                )


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # Unlike DirEntry's, this test does not raise on a link that leads to itself.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _walk(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
    if not is_url(folder):
        # Links to folders are followed, as people gather datasets that way, but not in circles.
        real = os.path.realpath(folder)
        if real in above or (above and not os.access(real, os.R_OK | os.X_OK)):
            return
        above = (*above, real)
    for name, is_folder in children(folder):
        if is_folder:
            yield from _walk(f"{folder}/{name}", f"{prefix}{name}/", above)
        else:
            yield prefix + name


def _stems(folder: str, only: list[str] | None) -> Iterator[tuple[bytes, bytes]]:
    top = (name for name, is_folder in children(folder) if not is_folder)
    below = (path for name in only or [] for path in _walk(f"{folder}/{name}", f"{name}/", ()))
    for path in _walk(folder, "", ()) if only is None else chain(top, below):
        stem = composed(path.rpartition("/")[2].rpartition(".")[0])
        yield os.fsencode(stem), os.fsencode(path)
        if stem.endswith("]") and (match := _YT_DLP_NAME.fullmatch(stem)):
            yield os.fsencode(match[1]), os.fsencode(path)
