"""Files on a web server."""

import errno
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.request import getproxies

import aiohttp
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from prep.media.remote import http
from prep.media.remote.file import RangedReads
from prep.media.remote.transfer import END, LONGEST_PAUSE, Answer, PassingError, retrying

_CONTENT_RANGE = re.compile(r"bytes[ =](?:(\d+)-\d+|\*)/(?:(\d+)|\*)")
Check = Callable[[aiohttp.ClientResponse], None]


def range_header(start: int, stop: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{'' if stop == END else stop - 1}"} if (start, stop) != (0, END) else {}


async def gather_body(read: Callable[[int], Awaitable[bytes]], size: int) -> bytes:
    """Up to `size` bytes. What came before a failure is kept, and the next call meets the failure again."""
    parts: list[bytes] = []
    try:
        while size and (part := await read(min(size, 1 << 20))):
            parts.append(part)
            size -= len(part)
    except Exception as error:  # each client has its own errors for a connection that breaks
        if not parts:
            stalled = isinstance(error, TimeoutError)
            raise PassingError(f"the server {'stalled' if stalled else 'cut the transfer off'}") from error
    return b"".join(parts)


def check_status(response: aiohttp.ClientResponse) -> None:
    status = response.status
    if status in (404, 410):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    if status in http.TRY_AGAIN:
        raise PassingError(http.status_line(response), http.asked_pause(response.headers))
    if status >= 400 and status != 416:
        raise OSError(errno.EACCES if status in (401, 403) else errno.EIO, http.status_line(response))


@contextmanager
def _connecting() -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientSSLError, http.MetadataAddressError) as error:
        raise OSError(errno.EIO, str(error)) from None
    except ValueError as error:
        raise OSError(errno.EINVAL, f"not a usable http(s) URL: {error}") from None
    except (aiohttp.ClientError, TimeoutError) as error:
        raise PassingError(str(error) or "the server stalled") from None


class WebFileSystem(RangedReads, HTTPFileSystem):
    """fsspec's own never tries again, takes a refusal for a missing file, and relies on ranges."""

    cachable = False

    def __init__(self, **options: Any) -> None:
        # aiohttp looks for a proxy before each request, which is too slow to do for nothing.
        session = partial(http.open_session, trust_env=bool(getproxies().keys() & {"http", "https"}))
        super().__init__(get_client=session, **options)
        self._quiet_until: dict[str | None, float] = {}  # a pause that a host asks for holds for all threads

    def request_range(self, path: str, start: int, stop: int) -> Answer:
        return self.answer(path, start, stop)

    def answer(
        self, url: str, start: int, stop: int, headers: Mapping[str, str] = {}, check: Check = check_status
    ) -> Answer:
        response = self.send("GET", url, {**headers, **range_header(start, stop)}, check)
        packed = response.headers.get("Content-Encoding", "identity") != "identity"
        if packed and response.status != 200:  # a range of compressed bytes cannot be inflated
            self.release(response)
            response = self.send("GET", url, headers, check)
        if response.status not in (200, 203, 206, 416):  # such as the page that a firewall sends with 202
            self.release(response)
            raise OSError(errno.EIO, http.status_line(response))
        read = partial(sync, self.loop, gather_body, response.content.read)
        close, version = partial(self.release, response), response.headers.get("ETag")
        sent = _CONTENT_RANGE.match(response.headers.get("Content-Range", ""))
        if not sent and response.status not in (206, 416):
            return Answer(0, None if packed else response.content_length, read, close, version, True)
        size = int(sent[2]) if sent and sent[2] else None
        if response.status == 416:  # the file ends before the range
            return Answer(start, start if size is None else size, lambda _: b"", close)
        return Answer(int(sent[1]) if sent and sent[1] else start, size, read, close, version)

    def send(
        self, method: str, url: str, headers: Mapping[str, str], check: Check, *, follow: bool = True
    ) -> aiohttp.ClientResponse:
        """One attempt. The caller releases the response."""
        with _connecting():
            target, headers = http.exact_url(url), {**self.kwargs.get("headers", {}), **headers}
            for _ in range(http.REDIRECTS + 1):
                response = self._send_once(method, target, headers, check)
                if not (follow and (onward := http.redirect(target, response))):
                    return response
                self.release(response)
                if onward.origin() != target.origin():
                    headers = {
                        k: v for k, v in headers.items() if k.lower() not in ("authorization", "cookie")
                    }
                target = onward
        raise OSError(errno.EIO, f"more than {http.REDIRECTS} redirects")

    def release(self, response: aiohttp.ClientResponse) -> None:
        self.loop.call_soon_threadsafe(response.release)

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        # Not HEAD, which a signature for GET does not cover.
        answer = retrying(lambda: self.request_range(path, 0, 1))
        answer.close()
        return {"name": path, "size": answer.size, "type": "file"}

    def exists(self, path: str, **_: Any) -> bool:
        try:
            return bool(self.info(path))
        except FileNotFoundError:
            return False

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        def attempt() -> list[Any]:
            with _connecting():
                return sync(self.loop, self._ls, path, detail)

        return retrying(attempt)

    def _raise_not_found_for_status(self, response: aiohttp.ClientResponse, url: str) -> None:
        check_status(response)

    def _send_once(self, method: str, url: URL, headers: Mapping[str, str], check: Check) -> Any:
        async def request() -> aiohttp.ClientResponse:
            options = self.kwargs | {"headers": headers, "allow_redirects": False}
            return await (await self.set_session()).request(method, url, **options)

        if (pause := self._quiet_until.get(url.host, 0) - time.monotonic()) > 0:
            time.sleep(pause)
        response = sync(self.loop, request)
        try:
            check(response)
        except BaseException as error:
            self.release(response)
            if isinstance(error, PassingError) and 0 < error.pause <= LONGEST_PAUSE:
                self._quiet_until[url.host] = time.monotonic() + error.pause
            raise
        return response
