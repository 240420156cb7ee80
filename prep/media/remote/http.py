"""The HTTP client behind downloads, web servers and the hub's files."""

import asyncio
import netrc
import os
import re
import socket
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from functools import cached_property, lru_cache
from ipaddress import ip_address, ip_network
from typing import Any, TypeVar
from urllib.parse import quote, urljoin
from urllib.request import getproxies, proxy_bypass
from weakref import WeakValueDictionary

import aiohttp
from yarl import URL

from prep import __version__
from prep.media.remote.transfer import END, PassingError

_Result = TypeVar("_Result")
AGENT = "clip-prep"
# Cloudflare answers 520 to 524 while the server behind it is down or slow.
TRY_AGAIN = frozenset({408, 425, 429, 500, 502, 503, 504, *range(520, 525)})
_LONGEST_PAUSE = 600.0  # the hub counts requests in windows of five minutes
_REDIRECTS = 10
_PRIVATE = ("authorization", "cookie")
_STALL = 30.0
_LONGEST_HEADER = 256 << 10
_PARTS = re.compile(r"(https?://[^/?#]+)([^#]*)(?:#.*)?", re.IGNORECASE | re.DOTALL)
_MUST_BE_QUOTED = re.compile(r"[^A-Za-z0-9._~:/?@!$&'()*+,;=\[\]%-]+|%(?![0-9A-Fa-f]{2})")
# Cloud machines hand out their credentials at these addresses, and a manifest or a redirect can name any.
_METADATA = [ip_network(one) for one in ("169.254.0.0/16", "100.100.100.200", "fe80::/10", "fd00:ec2::/32")]


class RequestError(Exception):
    """Another attempt would fail too. Not an `OSError`, which aiohttp takes for a failure that may pass."""


class Client:
    """For one event loop. `seconds` limits a request, and `options` are those of `aiohttp.ClientSession`."""

    def __init__(
        self, connections: int = END, seconds: float | None = None, many_hosts: bool = False, **options: Any
    ) -> None:
        self._connections, self._seconds, self._options = connections, seconds, options
        self._many_hosts, self._origin = many_hosts, lru_cache(1024)(_checked_origin)
        self._slots: WeakValueDictionary[str | None, asyncio.Semaphore] = WeakValueDictionary()
        self._quiet_until: dict[str | None, float] = {}  # a pause that a host asks for holds for all requests
        # aiohttp's `trust_env` would look for both again for each request, which costs more than the request.
        self._proxies, self._logins = getproxies(), {}
        with suppress(OSError, ValueError, netrc.NetrcParseError):
            self._logins = netrc.netrc(os.environ.get("NETRC") or os.path.expanduser("~/.netrc")).hosts

    async def get(
        self,
        address: str,
        use: Callable[[aiohttp.ClientResponse], Awaitable[_Result]],
        headers: Mapping[str, str] = {},
        **options: Any,
    ) -> _Result:
        """One attempt. `use` gets the answer that all redirects lead to, and reads it all or releases it."""
        try:
            url = self._exact(address)
            # Such a file's own compression is often given as its encoding.
            options["auto_decompress"] = not is_gzip_file(address)
            # Redirects are followed here, so that each host's limits hold for requests sent on to it.
            for _ in range(_REDIRECTS + 1):
                async with self._slots.setdefault(url.raw_host, asyncio.Semaphore(self._connections)):
                    response = await self._send(url, headers, options)
                    try:
                        if not (onward := self._onward(url, response)):
                            return await use(response)
                    except BaseException:
                        response.release()
                        raise
                response.release()
                if onward.origin() != url.origin():
                    headers = {k: v for k, v in headers.items() if k.lower() not in _PRIVATE}
                url = onward
        except aiohttp.ClientConnectorCertificateError as error:
            raise RequestError(str(error)) from None
        except ValueError as error:
            raise RequestError(f"not a usable http(s) URL: {error}") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _passing(error) from None
        raise RequestError(f"more than {_REDIRECTS} redirects")

    async def close(self) -> None:
        if "_session" in vars(self):
            await self._session.close()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        # Idle connections to thousands of hosts would use up the files that a process may have open.
        idle, jar = (1, aiohttp.DummyCookieJar()) if self._many_hosts else (15, None)
        ours: dict[str, Any] = {
            "connector": aiohttp.TCPConnector(limit=0, resolver=_Resolver(), keepalive_timeout=idle),
            "timeout": aiohttp.ClientTimeout(total=self._seconds, sock_connect=_STALL, sock_read=_STALL),
            "cookie_jar": jar,
            "max_line_size": _LONGEST_HEADER,
            "max_field_size": _LONGEST_HEADER,
        }
        headers = {"User-Agent": f"{AGENT}/{__version__}", "Accept-Encoding": "identity"}
        ours |= self._options | {"headers": headers | self._options.get("headers", {})}
        return aiohttp.ClientSession(**ours)

    async def _send(self, url: URL, headers: Mapping[str, str], options: Any) -> aiohttp.ClientResponse:
        while (pause := self._quiet_until.get(url.raw_host, 0) - time.monotonic()) > 0:
            await asyncio.sleep(pause)
        options = {"proxy": self._proxy(url), "headers": headers, "allow_redirects": False} | options
        has_login = "auth" in options or any(name.lower() == "authorization" for name in headers)
        return await self._session.get(url if has_login else self._logged_in(url), **options)

    def _onward(self, url: URL, response: aiohttp.ClientResponse) -> URL | None:
        """Where the answer sends us on to. Raises when it says to come again."""
        if response.status in TRY_AGAIN:
            if (pause := asked_pause(response.headers)) > (self._seconds or _LONGEST_PAUSE):
                raise RequestError(f"{status_line(response)}, and to wait {pause:,.0f} s")
            if pause:
                before = self._quiet_until.get(url.raw_host, 0)
                self._quiet_until[url.raw_host] = max(before, time.monotonic() + pause)
            raise PassingError(status_line(response), pause)
        if response.status // 100 != 3 or not (location := response.headers.get("Location")):
            return None
        return self._exact(location if _PARTS.match(location) else urljoin(str(url), location))

    def _exact(self, text: str) -> URL:
        """The path and query as they are written, since a signature covers them. Raises `ValueError`."""
        if not (parts := _PARTS.fullmatch(text.strip())):
            raise ValueError(text)
        rest = _MUST_BE_QUOTED.sub(lambda match: quote(match[0], errors="surrogateescape"), parts[2])
        return URL(self._origin(parts[1]) + rest, encoded=True)

    def _proxy(self, url: URL) -> URL | None:
        named = self._proxies.get(url.scheme) or self._proxies.get("all")
        if not named or proxy_bypass(f"{url.host}:{url.port}"):
            return None
        proxy = URL(named if "://" in named else f"http://{named}")
        if proxy.scheme not in ("http", "https"):
            raise RequestError(f"the proxy is a {proxy.scheme} one: name an HTTP proxy in {url.scheme}_proxy")
        return self._logged_in(proxy)

    def _logged_in(self, url: URL) -> URL:
        """By `.netrc`, but never its default entry, which would go to every host that a manifest names."""
        if url.host == "default" or url.user or not (login := self._logins.get(url.host or "")):
            return url
        return url.with_user(login[0] or login[1]).with_password(login[2])


class _Resolver(aiohttp.ThreadedResolver):
    async def resolve(self, *args: Any, **kwargs: Any) -> Any:
        found = await super().resolve(*args, **kwargs)
        for one in found:
            _refuse_metadata(one["host"])
        return found


def _passing(error: Exception) -> PassingError:
    if isinstance(error, aiohttp.ClientResponseError):  # its text has the URL, and so a proxy's password
        who = "proxy" if isinstance(error, aiohttp.ClientHttpProxyError) else "server"
        return PassingError(f"the {who} answered {error.status} {' '.join(error.message.split())}")
    if isinstance(error, TimeoutError):
        return PassingError("the server stalled, or took too long")
    is_cut = isinstance(error, aiohttp.ClientPayloadError)
    return PassingError("the server cut the transfer off" if is_cut else str(error) or type(error).__name__)


def status_line(response: aiohttp.ClientResponse) -> str:
    return f"the server answered {response.status} {response.reason or ''}".rstrip()


def asked_pause(headers: Any) -> float:
    """The seconds to wait, from `Retry-After` as a count or a date, or from the hub's `RateLimit`."""
    value = headers.get("Retry-After", "").strip()
    with suppress(ValueError, OverflowError):
        if re.fullmatch(r"[\d.]+", value):
            return float(value)
        if date := parsedate_tz(value):  # one without a zone is in GMT
            return max(mktime_tz(date) - time.time(), 0)
    spent = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(spent[1]) if spent else 0


def is_gzip_file(address: str) -> bool:
    return address.partition("?")[0].lower().endswith((".gz", ".tgz"))


def is_metadata_address(host: str) -> bool:
    with suppress(OSError, ValueError):
        host = socket.inet_ntoa(socket.inet_aton(host.rstrip(".")))  # the system also takes one long number
    try:
        address = ip_address(host)
    except ValueError:
        return False
    return any((getattr(address, "ipv4_mapped", None) or address) in network for network in _METADATA)


def _refuse_metadata(host: str) -> None:
    if is_metadata_address(host):
        raise RequestError(f"{host} is a link-local or cloud metadata address, which prep never asks")


def _checked_origin(text: str) -> str:
    origin = URL(text)
    _refuse_metadata(origin.raw_host or "")  # aiohttp does not take an address to the resolver
    return str(origin).rstrip("/")
