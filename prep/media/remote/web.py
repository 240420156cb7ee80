"""Files on a web server."""

import errno
import os
import re
import weakref
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urljoin

import aiohttp
from fsspec import AbstractFileSystem
from fsspec.asyn import get_loop, sync

from prep.media.remote import http
from prep.media.remote.file import RangedReads
from prep.media.remote.transfer import END, Answer, PassingError, retrying

_CONTENT_RANGE = re.compile(r"bytes[ =](?:(\d+)-\d+|\*)/(?:(\d+)|\*)")
_LINK = re.compile(r"""<a\s[^>]*?href=["']([^"'?#]+)""", re.IGNORECASE)
_COMPRESSIONS = ("gzip", "deflate", "br", "zstd")  # those that aiohttp undoes


def range_header(start: int, stop: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{'' if stop == END else stop - 1}"} if (start, stop) != (0, END) else {}


async def gather_body(read: Callable[[int], Awaitable[bytes]], size: int) -> bytes:
    """Up to `size` bytes. What came before a failure is kept, and the next call meets the failure again."""
    parts: list[bytes] = []
    try:
        while size and (part := await read(min(size, 1 << 20))):
            parts.append(part)
            size -= len(part)
    except Exception as error:  # S3's client has its own errors for a connection that breaks
        if not parts:
            stalled = isinstance(error, TimeoutError)
            raise PassingError(f"the server {'stalled' if stalled else 'cut the transfer off'}") from error
    return b"".join(parts)


async def _checked(response: aiohttp.ClientResponse) -> aiohttp.ClientResponse:
    if (status := response.status) in (404, 410):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    if status not in (200, 203, 206, 416):  # such as the page that a firewall sends with 202
        raise OSError(errno.EACCES if status in (401, 403) else errno.EIO, http.status_line(response))
    return response


def _close(loop: Any, client: http.Client) -> None:
    with suppress(Exception):  # the process is ending
        sync(loop, client.close, timeout=0.1)


class Server:
    """The client, for threads. `options` are those of a request."""

    def __init__(self, client: http.Client, **options: Any) -> None:
        self._client, self._options, self._loop = client, options, get_loop()
        weakref.finalize(self, _close, self._loop, client)

    def answer(self, url: str, start: int, stop: int, headers: Mapping[str, str]) -> Answer:
        def get(more: dict[str, str]) -> aiohttp.ClientResponse:
            return sync(self._loop, self._client.get, url, _checked, {**headers, **more}, **self._options)

        def is_inflated() -> bool:
            encoding = response.headers.get("Content-Encoding", "").lower()
            return encoding in _COMPRESSIONS and not http.is_gzip_file(url)

        response = get(range_header(start, stop))
        if is_inflated() and response.status != 200:  # a range of compressed bytes cannot be inflated
            self._loop.call_soon_threadsafe(response.release)
            response = get({})
        read = partial(sync, self._loop, gather_body, response.content.read)
        close, etag = partial(self._loop.call_soon_threadsafe, response.release), response.headers.get("ETag")
        sent = _CONTENT_RANGE.match(response.headers.get("Content-Range", ""))
        if not sent and response.status not in (206, 416):
            return Answer(0, None if is_inflated() else response.content_length, read, close, etag, True)
        size = int(sent[2]) if sent and sent[2] else None
        if response.status == 416:  # the file ends before the range
            return Answer(start, start if size is None else size, lambda _: b"", close)
        return Answer(int(sent[1]) if sent and sent[1] else start, size, read, close, etag)


class WebFileSystem(RangedReads, AbstractFileSystem):
    """fsspec's own never tries again, takes a refusal for a missing file, and relies on ranges."""

    protocol, cachable = ("http", "https"), False

    def __init__(self, **options: Any) -> None:
        """`options` come from the user's fsspec configuration."""
        super().__init__(**options)
        passed = {name: options[name] for name in ("auth", "cookies", "proxy", "ssl") if name in options}
        self._server = Server(http.Client(**options.get("client_kwargs", {})), **passed)
        self._headers = options.get("headers", {})

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return path

    def request_range(self, path: str, start: int, stop: int) -> Answer:
        return self._server.answer(path, start, stop, self._headers)

    def exists(self, path: str, **_: Any) -> bool:
        try:  # not with HEAD, which a signature for GET does not cover
            retrying(lambda: self.request_range(path, 0, 1)).close()
        except FileNotFoundError:
            return False
        return True

    def ls(self, path: str, **_: Any) -> list[dict[str, Any]]:
        """What the folder's page links to inside it. Such a page has no sizes."""
        folder = f"{path.rstrip('/')}/"
        links = _LINK.findall(self.cat_file(path).decode(errors="replace"))
        urls = dict.fromkeys(urljoin(folder, link) for link in links)
        return [{"name": url, "size": None} for url in urls if url.startswith(folder)]
