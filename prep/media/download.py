"""Fetching http(s) media on an event loop, ahead of the workers that decode it."""

import asyncio
import os
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import IO
from weakref import WeakValueDictionary

import aiohttp
from yarl import URL

from prep.errors import MediaError, Reason
from prep.media.disk import new_file
from prep.media.remote import http
from prep.media.remote.transfer import PassingError

_ATTEMPTS = 4
_FIRST_PAUSE = 0.5
_OPT_OUTS = ("noai", "noimageai")
# Any other word before a colon names the crawler that the directives after it are for.
_DIRECTIVES_WITH_VALUES = ("max-image-preview", "max-snippet", "max-video-preview", "unavailable_after")


@dataclass
class _Host:
    connections: asyncio.Semaphore
    quiet_until: float = 0.0  # a Retry-After holds for every request to the host


class Downloader:
    def __init__(
        self, folder: str, *, connections: int, timeout: float, max_gb: float, ignore_noai: bool = False
    ) -> None:
        self._connections, self._timeout, self._max_gb = connections, timeout, max_gb
        self._folder, self._ignore_noai = folder, ignore_noai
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
        return await http.open_session(self._timeout, cookie_jar=aiohttp.DummyCookieJar())

    async def _close(self) -> None:
        running = asyncio.all_tasks() - {asyncio.current_task()}
        for download in running:
            download.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        await self._session.close()

    async def _download(self, url: str) -> str | MediaError:
        path = os.path.join(self._folder, f"prep-download-{os.urandom(8).hex()}")
        try:
            with new_file(path) as file:
                await self._persist(url, file)
        except BaseException as error:
            with suppress(FileNotFoundError):
                os.remove(path)
            if isinstance(error, MediaError):
                return error
            raise
        return path

    async def _persist(self, url: str, file: IO[bytes]) -> None:
        for attempt in range(_ATTEMPTS):
            if attempt:
                await asyncio.sleep(_FIRST_PAUSE * 2 ** (attempt - 1))
            try:
                return await self._attempt(http.exact_url(url), file)
            except TimeoutError:
                cause = "the server stalled, or took longer than --timeout"
            except (ValueError, aiohttp.NonHttpUrlClientError) as error:
                raise MediaError(Reason.DOWNLOAD_FAILED, f"not a usable http(s) URL: {error}") from None
            except http.MetadataAddressError as error:
                raise MediaError(Reason.DOWNLOAD_FAILED, str(error)) from None
            except aiohttp.ClientPayloadError:
                cause = "the server cut the transfer off"
            except (aiohttp.ClientError, PassingError) as error:
                cause = str(error) or type(error).__name__
        raise MediaError(Reason.DOWNLOAD_FAILED, f"{cause}, in {_ATTEMPTS} attempts")

    async def _attempt(self, url: URL, file: IO[bytes]) -> None:
        # Redirects are followed here, so that each host's limit holds for requests sent on to it.
        for _ in range(http.REDIRECTS):
            host = self._hosts.setdefault(url.host, _Host(asyncio.Semaphore(self._connections)))
            async with host.connections:
                while (pause := host.quiet_until - time.monotonic()) > 0:
                    await asyncio.sleep(pause)
                async with self._session.get(url, allow_redirects=False) as response:
                    if response.status == 200:
                        return await self._save(response, file)
                if onward := http.redirect(url, response):
                    url = onward
                    continue
                answer, pause = http.status_line(response), http.asked_pause(response.headers)
                if response.status not in http.TRY_AGAIN:
                    raise MediaError(Reason.DOWNLOAD_FAILED, answer)
                if pause > self._timeout:
                    raise MediaError(Reason.DOWNLOAD_FAILED, f"{answer}, and to wait longer than --timeout")
                host.quiet_until = max(host.quiet_until, time.monotonic() + pause)
                await asyncio.sleep(pause)
                raise PassingError(answer)
        raise MediaError(Reason.DOWNLOAD_FAILED, f"more than {http.REDIRECTS} redirects")

    async def _save(self, response: aiohttp.ClientResponse, file: IO[bytes]) -> None:
        if not self._ignore_noai and (directive := _opt_out(response.headers.getall("X-Robots-Tag", []))):
            raise MediaError(
                Reason.OPTED_OUT,
                f"its server asks that it not be used to train AI (X-Robots-Tag: {directive})",
            )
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


def _opt_out(headers: list[str]) -> str | None:
    """The directive that forbids training, if one of these headers has it for every crawler or for ours."""
    for header in headers:
        crawler = "*"
        for directive in header.lower().split(","):
            name, colon, rest = (part.strip() for part in directive.partition(":"))
            if colon and name not in _DIRECTIVES_WITH_VALUES and " " not in name:  # a date has colons too
                crawler, name = name, rest
            if name in _OPT_OUTS and crawler in ("*", http.AGENT):
                return name
    return None
