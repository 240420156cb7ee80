"""Telling paths from fsspec URLs."""

import os
import re
from typing import Any
from urllib.parse import unquote

from prep.errors import UsageError

_SCHEME = re.compile(r"(\w+::)*[A-Za-z][A-Za-z0-9+._-]+://")  # fsspec chains protocols with `::`


def is_url(location: str) -> bool:
    return "://" in location and _SCHEME.match(location) is not None


def is_http(location: str) -> bool:
    """Such a server has no listing to rely on."""
    return location[:8].lower().startswith(("http://", "https://"))


def is_web(location: str) -> bool:
    """Whether reading media from there needs `--download`."""
    return "://" in location and re.match(r"(.*::)?(https?|ftp)://", location, re.IGNORECASE) is not None


def absolute(location: str | os.PathLike[str]) -> str:
    """An absolute path or a URL, with no slash at its end."""
    location = os.fspath(location)
    if location.startswith("file://"):
        location = unquote(location.removeprefix("file://"))
    return location.rstrip("/") if is_url(location) else os.path.abspath(os.path.expanduser(location))


def filesystem(url: str) -> tuple[Any, str]:
    """A URL's file system, and its path in that. fsspec keeps one for each process, so a fork is safe."""
    import fsspec  # local files are read without it, which saves its import

    try:
        return fsspec.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise UsageError(f"cannot reach {url}: {error}") from None
