"""Telling paths from fsspec URLs, and the file system behind each URL."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from urllib.parse import unquote

from prep.errors import UsageError

_SCHEME = re.compile(r"(\w+::)*[A-Za-z][A-Za-z0-9+._-]+://")  # fsspec chains protocols with `::`
_HUB = r"hf://(?!buckets/)"
# The URLs that we read in our own way: the module and class of each, and the variables that name its server.
_OWN = {
    _HUB: ("hub", "HubFileSystem", ("HF_ENDPOINT", "HF_TOKEN")),
    r"(?i:https?)://": ("web", "WebFileSystem", ()),
    r"s3a?://": ("s3", "BucketFileSystem", ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_PROFILE")),
}
_made: dict[tuple[Any, ...], Any] = {}


def is_url(location: str) -> bool:
    return "://" in location and _SCHEME.match(location) is not None


def is_http(location: str) -> bool:
    """Such a server has no listing to rely on."""
    return location[:8].lower().startswith(("http://", "https://"))


def is_hub(location: str) -> bool:
    """Whether it is in a repository of the Hugging Face hub, where each write is a commit."""
    return re.match(_HUB, location) is not None


def is_web(location: str) -> bool:
    """Whether reading media from there needs `--download`."""
    return "://" in location and re.match(r"(.*::)?(https?|ftp)://", location, re.IGNORECASE) is not None


def absolute(location: str | os.PathLike[str]) -> str:
    """An absolute path or a URL, with no slash at its end."""
    location = os.fspath(location)
    if location.startswith("file://"):
        location = unquote(location.removeprefix("file://"))
    if is_http(location) and "?" in location:
        return location  # a signature may end in a slash
    return location.rstrip("/") if is_url(location) else os.path.abspath(os.path.expanduser(location))


def filesystem(url: str) -> tuple[Any, str]:
    """A URL's file system, and its path in that. Each process has its own, so a fork is safe."""
    import fsspec  # local files are read without it, which saves its import

    try:
        for pattern, (module, name, variables) in _OWN.items():
            if re.match(pattern, url):
                key = (module, os.getpid(), *map(os.environ.get, variables))
                if key not in _made:
                    kind = getattr(import_module(f"prep.media.remote.{module}"), name)
                    _made.setdefault(key, kind(use_listings_cache=False))
                return _made[key], _made[key]._strip_protocol(url)
        return fsspec.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        remedy = ": pip install 'clip-prep[s3]'" * (getattr(error, "name", None) == "s3fs")
        raise UsageError(f"cannot reach {url}: {error}{remedy}") from None


@contextmanager
def as_os_error(url: str) -> Iterator[None]:
    """Each fsspec backend raises its own kinds of error; callers handle just `OSError`."""
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url) from None
    except (MemoryError, UsageError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise OSError(error.errno, error.strerror, error.filename or url) from error
        raise OSError(errno.EIO, str(error) or type(error).__name__, url) from error
