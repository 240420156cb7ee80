"""What downloads, web servers and the hub have in common: URLs, connections and headers."""

import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from ipaddress import ip_address, ip_network
from typing import Any
from urllib.parse import quote, urljoin

import aiohttp
from yarl import URL

from prep import __version__

AGENT = "clip-prep"
REDIRECTS = 10
# Cloudflare answers 520 to 524 while the server behind it is down or slow.
TRY_AGAIN = frozenset({408, 425, 429, 500, 502, 503, 504, *range(520, 525)})
_STALL = 30.0
_LONGEST_HEADER = 256 << 10
_PARTS = re.compile(r"(https?://[^/?#]+)([^#]*)(?:#.*)?", re.IGNORECASE | re.DOTALL)
_MUST_BE_QUOTED = re.compile(r"[^A-Za-z0-9._~:/?@!$&'()*+,;=\[\]%-]+|%(?![0-9A-Fa-f]{2})")
# Cloud machines hand out their credentials at these addresses, and a manifest or a redirect can name any.
_METADATA = [ip_network(one) for one in ("169.254.0.0/16", "100.100.100.200", "fe80::/10", "fd00:ec2::/32")]


def exact_url(text: str) -> URL:
    """The path and query as they are written, since a signature covers them. Raises `ValueError`."""
    if not (parts := _PARTS.fullmatch(text.strip())):
        raise ValueError(text)
    origin = URL(parts[1])
    _refuse_metadata(origin.host or "")
    rest = _MUST_BE_QUOTED.sub(lambda match: quote(match[0], errors="surrogateescape"), parts[2])
    return URL(f"{str(origin).rstrip('/')}{rest}", encoded=True)


def redirect(url: URL, response: aiohttp.ClientResponse) -> URL | None:
    """Where the answer to a request for `url` sends us on to."""
    if response.status // 100 != 3 or not (location := response.headers.get("Location")):
        return None
    return exact_url(location if _PARTS.match(location) else urljoin(str(url), location))


def status_line(response: aiohttp.ClientResponse) -> str:
    return f"the server answered {response.status} {response.reason or ''}".rstrip()


def asked_pause(headers: Any) -> float:
    """The seconds to wait, from `Retry-After` as a count or a date, or from the hub's `RateLimit`."""
    if value := headers.get("Retry-After", "").strip():
        with suppress(ValueError, OverflowError):
            is_count = re.fullmatch(r"[\d.]+", value)
            return max(
                float(value) if is_count else parsedate_to_datetime(value).timestamp() - time.time(), 0
            )
    spent = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(spent[1]) if spent else 0


def is_metadata_address(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return False
    return any((getattr(address, "ipv4_mapped", None) or address) in network for network in _METADATA)


class MetadataAddressError(Exception):
    """Not an `OSError`, which aiohttp would take for a failure that may pass."""


def _refuse_metadata(host: str) -> None:
    if is_metadata_address(host):
        raise MetadataAddressError(f"{host} is a link-local or cloud metadata address, which prep never asks")


class _Connector(aiohttp.TCPConnector):
    async def _resolve_host(self, *args: Any, **kwargs: Any) -> Any:
        found = await super()._resolve_host(*args, **kwargs)
        for one in found:
            _refuse_metadata(one["host"])
        return found


async def open_session(seconds: float | None = None, **options: Any) -> aiohttp.ClientSession:
    """`seconds` limits a whole request. `options` are those of the user's fsspec configuration."""
    headers = {"User-Agent": f"{AGENT}/{__version__}", "Accept-Encoding": "identity"}
    ours: dict[str, Any] = {
        "connector": _Connector(limit=0),
        "timeout": aiohttp.ClientTimeout(total=seconds, sock_connect=_STALL, sock_read=_STALL),
        "headers": headers | options.pop("headers", {}),
        "trust_env": True,
        "requote_redirect_url": False,
        "max_line_size": _LONGEST_HEADER,
        "max_field_size": _LONGEST_HEADER,
    }
    return aiohttp.ClientSession(**ours | options)
