"""Fetching http(s) media on an event loop, ahead of the workers that decode it."""

import asyncio
import os
import tempfile
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import IO
from weakref import WeakValueDictionary

import aiohttp
from yarl import URL

from prep import __version__
from prep.errors import MediaError, Reason

_ATTEMPTS = 4
_FIRST_PAUSE = 0.5
_STALL = 30.0
_REDIRECTS = 10
_TRY_AGAIN = frozenset({408, 425, 429, 500, 502, 503, 504})


@dataclass
class _Host:
    connections: asyncio.Semaphore
    quiet_until: float = 0.0  # a Retry-After holds for every request to the host


class _PassingError(Exception):
    """Another attempt may succeed."""


class Downloader:
    def __init__(self, folder: str, *, connections: int, timeout: float, max_gb: float) -> None:
        self._connections, self._timeout, self._max_gb = connections, timeout, max_gb
        self._folder = folder
        self._hosts: WeakValueDictionary[str | None, _Host] = WeakValueDictionary()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._session = asyncio.run_coroutine_threadsafe(self._open(), self._loop).result()

    def start(self, url: str) -> "Future[str | MediaError]":
        """The temporary file that it arrives in, or why it did not."""
        return asyncio.run_coroutine_threadsafe(self._download(url), self._loop)

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _open(self) -> aiohttp.ClientSession:
        limit = self._timeout
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=limit, sock_connect=_STALL, sock_read=_STALL),
            headers={"User-Agent": f"clip-prep/{__version__}", "Accept-Encoding": "identity"},
            cookie_jar=aiohttp.DummyCookieJar(),
            trust_env=True,
        )

    async def _close(self) -> None:
        running = asyncio.all_tasks() - {asyncio.current_task()}
        for download in running:
            download.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        await self._session.close()

    async def _download(self, url: str) -> str | MediaError:
        with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
            try:
                await self._persist(url, file)
            except MediaError as error:
                os.remove(file.name)
                return error
        return file.name

    async def _persist(self, url: str, file: IO[bytes]) -> None:
        for attempt in range(_ATTEMPTS):
            if attempt:
                await asyncio.sleep(_FIRST_PAUSE * 2 ** (attempt - 1))
            try:
                return await self._attempt(URL(url), file)
            except TimeoutError:
                cause = "the server stalled, or took longer than --timeout"
            except (ValueError, aiohttp.NonHttpUrlClientError) as error:
                raise MediaError(Reason.DOWNLOAD_FAILED, f"not a usable http(s) URL: {error}") from None
            except aiohttp.ClientPayloadError:
                cause = "the server cut the transfer off"
            except (aiohttp.ClientError, _PassingError) as error:
                cause = str(error) or type(error).__name__
        raise MediaError(Reason.DOWNLOAD_FAILED, f"{cause}, in {_ATTEMPTS} attempts")

    async def _attempt(self, url: URL, file: IO[bytes]) -> None:
        # Redirects are followed here, so that each host's limit holds for requests sent on to it.
        for _ in range(_REDIRECTS):
            host = self._hosts.setdefault(url.host, _Host(asyncio.Semaphore(self._connections)))
            async with host.connections:
                while (pause := host.quiet_until - time.monotonic()) > 0:
                    await asyncio.sleep(pause)
                async with self._session.get(url, allow_redirects=False) as response:
                    if response.status == 200:
                        return await self._save(response, file)
                if response.status // 100 == 3 and "Location" in response.headers:
                    url = url.join(URL(response.headers["Location"]))
                    continue
                answer = f"the server answered {response.status} {response.reason}"
                pause = _retry_after(response.headers.get("Retry-After", "0"))
                if response.status not in _TRY_AGAIN:
                    raise MediaError(Reason.DOWNLOAD_FAILED, answer)
                if pause > self._timeout:
                    raise MediaError(Reason.DOWNLOAD_FAILED, f"{answer}, and to wait longer than --timeout")
                host.quiet_until = max(host.quiet_until, time.monotonic() + pause)
                await asyncio.sleep(pause)
                raise _PassingError(answer)
        raise MediaError(Reason.DOWNLOAD_FAILED, f"more than {_REDIRECTS} redirects")

    async def _save(self, response: aiohttp.ClientResponse, file: IO[bytes]) -> None:
        limit = self._max_gb
        too_large = MediaError(Reason.TOO_LARGE, f"it is larger than the {limit:g} GB of --max-download")
        if (response.content_length or 0) > limit * 2**30:
            raise too_large
        file.seek(0)
        file.truncate()
        async for chunk in response.content.iter_any():
            file.write(chunk)
            if file.tell() > limit * 2**30:
                raise too_large


def _retry_after(value: str) -> float:
    """Seconds, from a count of them or from a date."""
    with suppress(ValueError):
        return max(
            int(value) if value.isdigit() else parsedate_to_datetime(value).timestamp() - time.time(), 0
        )
    return 0
