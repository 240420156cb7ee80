"""Telling a user's files by their names, and opening them on a disk or behind an fsspec URL."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from prep.errors import UsageError
from prep.media.locations import filesystem, is_http, is_url
from prep.media.spool import Extent, Spool
from prep.media.store import Store
from prep.values import RARE_STILL_SUFFIXES, STILL_SUFFIXES, VIDEO_SUFFIXES

STILLS = STILL_SUFFIXES | RARE_STILL_SUFFIXES
MEDIA_SUFFIXES = VIDEO_SUFFIXES | STILLS
SUFFIXES_OF = {"videos": VIDEO_SUFFIXES, "stills": STILLS | {".gif"}, "either": MEDIA_SUFFIXES}


def suffix(name: str) -> str:
    dot = name.rfind(".")
    return name[dot:].lower() if dot > name.rfind("/") else ""


def is_video_name(name: str) -> bool:
    """A GIF does not count, because collections of images have those too."""
    return (extension := suffix(name)) in VIDEO_SUFFIXES and extension != ".gif"


def standing(name: str) -> int:
    """Of files with one stem the lowest is the media: a picture is a thumbnail, and a rare one a copy."""
    return (suffix(name) not in VIDEO_SUFFIXES) + (suffix(name) in RARE_STILL_SUFFIXES)


def is_folder(location: str) -> bool:
    if not is_url(location):
        return os.path.isdir(location)
    if is_http(location):
        return False
    store, path = filesystem(location)
    with reading(location):
        return bool(store.isdir(path))


@contextmanager
def reading(location: str) -> Iterator[None]:
    """Turn whatever stops a whole file from being read into a message that names it."""
    try:
        yield
    except UsageError:
        raise
    except FileNotFoundError:
        raise UsageError(f"{location} does not exist") from None
    except UnicodeError as error:
        raise UsageError(f"cannot read {location}: {error}; name its encoding with --encoding") from None
    # fsspec raises ValueError when it has to seek on a server that cannot.
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UsageError(f"cannot read {location}: {getattr(error, 'strerror', None) or error}") from None


class FetchedLocation(str):
    """The location of a remote file that is read several times, with the one copy that was fetched."""

    copy: Extent


def fetched(location: str, file: IO[bytes], spool: Spool) -> str:
    if is_url(location):
        file.seek(0)
        location = FetchedLocation(location)
        location.copy = spool.add(iter(lambda: file.read(2**20), b""))
    return location


def open_stored(location: str) -> IO[bytes]:
    """The file's bytes as they are stored."""
    return location.copy.open() if isinstance(location, FetchedLocation) else Store(location).open("")


@contextmanager
def open_text(location: str, encoding: str | None) -> Iterator[IO[str]]:
    """Bytes that do not decode become lone surrogates, so that only their own row is rejected."""
    with open_stored(location) as stored:
        data: Any = gzip.GzipFile(fileobj=stored) if suffix(location) == ".gz" else stored
        yield io.TextIOWrapper(data, encoding or "utf-8", errors="surrogateescape")


def read_blocks(location: str) -> Iterator[bytes]:
    with reading(location), open_stored(location) as file:
        while block := file.read(2**20):
            yield block
