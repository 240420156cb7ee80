"""Fetching http(s) media on an event loop, ahead of the workers that decode it."""

import asyncio
import os
import queue
import tempfile
import threading
import time
from bisect import insort
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import IO
from weakref import WeakValueDictionary

import aiohttp
from yarl import URL

from prep import __version__
from prep.build.execution import Execution
from prep.build.schedule import cost
from prep.build.work import Task
from prep.errors import MediaError, Reason
from prep.media.locations import is_web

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
    def __init__(self, execution: Execution, folder: str) -> None:
        self._execution = execution
        self._folder = folder
        self._hosts: WeakValueDictionary[str | None, _Host] = WeakValueDictionary()
        self._done: queue.SimpleQueue[asyncio.Future[Task]] = queue.SimpleQueue()
        self._running: set[asyncio.Task[Task]] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._session = asyncio.run_coroutine_threadsafe(self._open(), self._loop).result()

    def fetch(self, tasks: Iterable[Task], workers: int) -> Iterator[Task]:
        """The tasks as their media arrives. Those on disk or under way are bounded in number."""
        limit, ahead = 4 * max(self._execution.connections, workers), 0
        for task in tasks:
            if is_web(task.path) and not task.member:
                self._loop.call_soon_threadsafe(self._start, task)
                ahead += 1
            else:
                yield task
            if ahead >= limit:
                ahead -= 1
                yield self._next()
        arrived: list[Task] = []
        for _ in range(ahead):  # the last ones go largest first, so that all workers finish together
            while not (arrived and self._done.empty()):
                insort(arrived, self._next(), key=cost)
            yield arrived.pop()

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _next(self) -> Task:
        download = self._done.get()
        if download.cancelled():
            raise InterruptedError
        return download.result()

    async def _open(self) -> aiohttp.ClientSession:
        limit = self._execution.timeout
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=limit, sock_connect=_STALL, sock_read=_STALL),
            headers={"User-Agent": f"clip-prep/{__version__}", "Accept-Encoding": "identity"},
            cookie_jar=aiohttp.DummyCookieJar(),
            trust_env=True,
        )

    async def _close(self) -> None:
        for download in self._running:
            download.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        await self._session.close()

    def _start(self, task: Task) -> None:
        download = self._loop.create_task(self._download(task))
        self._running.add(download)
        download.add_done_callback(self._running.discard)
        download.add_done_callback(self._done.put)

    async def _download(self, task: Task) -> Task:
        with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
            try:
                await self._persist(task.path, file)
            except MediaError as error:
                os.remove(file.name)
                return task._replace(fetched=error)
        return task._replace(fetched=file.name)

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
            host = self._hosts.setdefault(url.host, _Host(asyncio.Semaphore(self._execution.connections)))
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
                if pause > self._execution.timeout:
                    raise MediaError(Reason.DOWNLOAD_FAILED, f"{answer}, and to wait longer than --timeout")
                host.quiet_until = max(host.quiet_until, time.monotonic() + pause)
                await asyncio.sleep(pause)
                raise _PassingError(answer)
        raise MediaError(Reason.DOWNLOAD_FAILED, f"more than {_REDIRECTS} redirects")

    async def _save(self, response: aiohttp.ClientResponse, file: IO[bytes]) -> None:
        limit = self._execution.max_download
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
