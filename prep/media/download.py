"""Fetching http(s) media on an event loop, ahead of the workers that decode it."""

import asyncio
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import IO

import aiohttp

from prep.errors import MediaError, Reason
from prep.media.disk import new_file
from prep.media.remote import http
from prep.media.remote.transfer import PassingError

_ATTEMPTS = 4
_FIRST_PAUSE = 0.5
_LOOKUPS = 256  # of names at once. A dead one can take seconds, and asyncio has only a few threads for them
_IN_MEMORY = 512 << 10
_OPT_OUTS = ("noai", "noimageai")
# Any other word before a colon names the crawler that the directives after it are for.
_DIRECTIVES_WITH_VALUES = ("max-image-preview", "max-snippet", "max-video-preview", "unavailable_after")


class _Body:
    """What has arrived of one answer. It moves from memory to a file when it passes `in_memory` bytes."""

    def __init__(self, folder: str, in_memory: int) -> None:
        self.size = 0
        self._folder, self._in_memory = folder, in_memory
        self._chunks: list[bytes] = []
        self._file: IO[bytes] | None = None

    def add(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self.size += len(chunk)
        if self.size > self._in_memory:
            if not self._file:
                self._path = os.path.join(self._folder, f"prep-download-{os.urandom(8).hex()}")
                self._file = new_file(self._path)
            self._file.writelines(self._chunks)
            self._chunks.clear()

    def take(self) -> str | bytes:
        if not self._file:
            return b"".join(self._chunks)
        self._file.close()
        self._file = None
        return self._path

    def close(self) -> None:
        """Remove the file, unless it was taken."""
        if self._file:
            with suppress(OSError):  # closing flushes, which fails again on a full disk
                self._file.close()
            os.remove(self._path)


class Downloader:
    def __init__(
        self, folder: str, *, connections: int, timeout: float, max_gb: float, ignore_noai: bool = False
    ) -> None:
        self._folder, self._max_gb, self._ignore_noai = folder, max_gb, ignore_noai
        self._client = http.Client(connections, timeout, many_hosts=True)
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(_LOOKUPS))
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def start(self, url: str, *, to_file: bool = False) -> "Future[str | bytes | MediaError]":
        """The content if it is small, else the temporary file that it arrives in, or why it did not."""
        return asyncio.run_coroutine_threadsafe(self._download(url, 0 if to_file else _IN_MEMORY), self._loop)

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _close(self) -> None:
        running = asyncio.all_tasks() - {asyncio.current_task()}
        for download in running:
            download.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        await self._client.close()

    async def _download(self, url: str, in_memory: int) -> str | bytes | MediaError:
        for attempt in range(_ATTEMPTS):
            if attempt:
                await asyncio.sleep(_FIRST_PAUSE * 2 ** (attempt - 1))
            try:
                return await self._client.get(url, partial(self._save, in_memory))
            except PassingError as error:
                cause = str(error)
            except http.RequestError as error:
                return MediaError(Reason.DOWNLOAD_FAILED, str(error))
            except MediaError as error:
                return error
        return MediaError(Reason.DOWNLOAD_FAILED, f"{cause}, in {_ATTEMPTS} attempts")

    async def _save(self, in_memory: int, response: aiohttp.ClientResponse) -> str | bytes:
        if response.status != 200:
            raise http.RequestError(http.status_line(response))
        if not self._ignore_noai and (directive := _opt_out(response.headers.getall("X-Robots-Tag", []))):
            raise MediaError(
                Reason.OPTED_OUT,
                f"its server asks that it not be used to train AI (X-Robots-Tag: {directive})",
            )
        limit = self._max_gb
        too_large = MediaError(Reason.TOO_LARGE, f"it is larger than the {limit:g} GB of --max-download")
        if (response.content_length or 0) > limit * 2**30:
            raise too_large
        with closing(_Body(self._folder, in_memory)) as body:
            async for chunk in response.content.iter_any():
                body.add(chunk)
                if body.size > limit * 2**30:
                    raise too_large
            return body.take()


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
