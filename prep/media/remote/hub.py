"""Repositories of the Hugging Face hub, at `hf://` URLs.

The hub's own file system fetches megabytes for each small read, lists a folder to open a file, and makes a
commit of each write. The hub limits all three.
"""

import errno
import json
import os
import posixpath
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from threading import Lock
from typing import Any
from urllib.parse import quote, unquote

import aiohttp
from fsspec import AbstractFileSystem
from fsspec.asyn import sync

from prep.media.remote import http
from prep.media.remote.commits import Commits
from prep.media.remote.file import RangedReads
from prep.media.remote.transfer import END, Answer, PassingError, retrying
from prep.media.remote.web import WebFileSystem, check_status, gather_body

_PATH = re.compile(
    r"((?:(dataset|space|model)s/)?+([\w.-]+/[\w.-]+)(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?)(?:/(.*))?",
    re.DOTALL,
)
_TRUSTED_FOR = 2.0  # seconds, before we ask again whether the repository has a new commit
_SIBLINGS = 3  # once so many folders have been listed side by side, the rest are listed together

# The size of each file in a folder by its name, and None for a folder.
_Listing = dict[str, int | None]


class Repository:
    """One revision. What is learnt about it holds until an answer shows another commit."""

    def __init__(self, web: WebFileSystem, kind: str, name: str, revision: str) -> None:
        from huggingface_hub import constants

        self._web, self._name, self._kind, self._revision = web, name, kind, revision
        self._endpoint = (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        self._offline = constants.HF_HUB_OFFLINE
        self.commits = Commits(self._endpoint, kind, name, revision, self._refuse, self.forget)
        self._commit: str | None = None
        self._resolving = [Lock() for _ in range(64)]
        self.forget()

    def forget(self) -> None:
        self._listings: dict[str, _Listing] = {}
        self._listed_in: Counter[str] = Counter()
        self._locations: dict[str, str] = {}
        self._seen_at = -_TRUSTED_FOR

    def request_range(self, path: str, start: int, stop: int) -> Answer:
        if answer := self.commits.read(path, start):
            return answer
        if (start, stop) == (0, END):
            return self._answer(self._file_url(path), start, stop)
        # The hub counts the requests that it redirects, and its CDN does not, so the CDN's address is kept.
        if start and (known := self._locations.get(path)):
            try:
                return self._answer(known, start, stop)
            except OSError:  # its signature has run out
                if self._locations.get(path) == known:
                    self._locations.pop(path, None)
        with self._resolving[hash(path) % len(self._resolving)]:
            location = (start and self._locations.get(path)) or self._resolve(path)
            self._locations[path] = location
        return self._answer(location, start, stop)

    def is_file(self, path: str) -> bool:
        if (size := self.commits.sizes().get(path, False)) is not False:
            return size is not None
        try:
            return bool(path and retrying(partial(self._resolve, path)))
        except FileNotFoundError:
            return False

    def listing(self, folder: str) -> _Listing:
        """With the writes that wait for a commit. A folder that is not there is empty."""
        waiting, prefix = self.commits.sizes(), f"{folder}/".lstrip("/")
        found = dict(self.committed(folder))
        for path, size in waiting.items():
            name, deeper, _ = path.removeprefix(prefix).partition("/")
            if path.startswith(prefix) and size is not None:
                found[name] = None if deeper else size
            elif path == prefix + name:
                found.pop(name, None)
        return found

    def committed(self, folder: str) -> _Listing:
        if time.monotonic() - self._seen_at > _TRUSTED_FOR and not self.commits.batching:
            self._listings = self._listings if self._is_unchanged() else {}
        listings, (parent, _, name) = self._listings, folder.rpartition("/")
        if folder and parent in listings and listings[parent].get(name, 0) is not None:
            return {}
        if folder not in listings:
            self._listed_in[parent] += bool(folder)
            together = self._listed_in[parent] > _SIBLINGS
            top, found = parent if together else folder, defaultdict[str, _Listing](dict)
            try:
                for entry in self._tree(top, recursive=together):
                    above, _, name = entry["path"].rpartition("/")
                    found[above][name] = entry["size"] if entry["type"] == "file" else None
            except FileNotFoundError:
                if not top:
                    raise
            listings.update({folder: {}, **found})
        return listings[folder]

    def _is_unchanged(self) -> bool:
        """The answer about any file names the commit, and counts against a looser limit than a listing."""
        before = self._commit
        with suppress(FileNotFoundError, PermissionError):  # a gated repository can still be listed
            retrying(partial(self._resolve, ".gitattributes"))
        self._seen_at = time.monotonic()
        return before is not None and before == self._commit

    def _tree(self, folder: str, *, recursive: bool) -> Iterator[dict[str, Any]]:
        async def page(response: aiohttp.ClientResponse) -> tuple[Any, str]:
            text = await gather_body(response.content.read, END)
            if not response.content.at_eof():
                raise PassingError("the server cut the transfer off")
            onward = re.search(r'<([^>]+)>\s*;\s*rel="?next', response.headers.get("Link", ""))
            return json.loads(text), onward[1] if onward else ""

        url = f"{self._endpoint}/api/{self._kind}s/{self._name}/tree/{quote(self._revision, safe='')}"
        url += f"/{quote(folder, safe='')}" * bool(folder) + "?recursive=true" * recursive
        while url:
            entries, url = retrying(lambda url=url: sync(self._web.loop, page, self._send("GET", url)))  # type: ignore[misc]
            yield from entries

    def _resolve(self, path: str) -> str:
        """Where a file's bytes are. The hub redirects within itself by paths, and to its CDN by URLs."""
        url = self._file_url(path)
        for _ in range(http.REDIRECTS):
            response = self._send("HEAD", url, follow=False)
            self._web.release(response)
            if not (onward := http.redirect(http.exact_url(url), response)):
                break
            url = str(onward)
            if "://" in response.headers["Location"].partition("?")[0]:
                break
        return url

    def _file_url(self, path: str) -> str:
        kind = "" if self._kind == "model" else f"{self._kind}s/"
        return f"{self._endpoint}/{kind}{self._name}/resolve/{quote(self._revision, safe='')}/{quote(path)}"

    def _answer(self, url: str, start: int, stop: int) -> Answer:
        return self._web.answer(url, start, stop, self._headers(url), self._check)

    def _send(self, method: str, url: str, *, follow: bool = True) -> aiohttp.ClientResponse:
        return self._web.send(method, url, self._headers(url), self._check, follow=follow)

    def _headers(self, url: str) -> dict[str, str]:
        """The token goes to the hub alone."""
        if self._offline:
            raise OSError(errno.ENETDOWN, "HF_HUB_OFFLINE is set")
        return self._authorization if url.startswith(f"{self._endpoint}/") else {}

    @cached_property
    def _authorization(self) -> dict[str, str]:
        from huggingface_hub import constants, get_token

        token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
        return {"Authorization": f"Bearer {token}"} if token else {}

    def _check(self, response: aiohttp.ClientResponse) -> None:
        if commit := response.headers.get("X-Repo-Commit"):
            if commit != self._commit:
                self.forget()
            self._commit, self._seen_at = commit, time.monotonic()
        if str(response.url).startswith(f"{self._endpoint}/"):
            self._refuse(response.status, response.headers)
        check_status(response)

    def _refuse(self, status: int, headers: Any) -> None:
        """Raises for the answers that concern the whole repository."""
        code, login = headers.get("X-Error-Code"), "log in with `hf auth login`, or set HF_TOKEN"
        if code == "GatedRepo":
            page = self._file_url("").partition("/resolve/")[0]
            cause = f"{self._name} is gated: ask for access at {page}, and {login}"
        elif code == "RevisionNotFound":
            cause = f"{self._name} has no revision {self._revision!r}"
        elif code == "RepoNotFound" or status == 401:  # the hub does not tell a stranger which it is
            cause = (
                f"the hub has no {self._kind} {self._name}, or it is private: check the name, and {login}."
                " A repository to write to must be created first"
            )
        else:
            return
        self.__dict__.pop("_authorization", None)  # the user may log in and try again
        raise OSError(errno.EACCES, cause)


class HubFileSystem(RangedReads, AbstractFileSystem):
    protocol, cachable = "hf", False

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._web = WebFileSystem()
        self._web.kwargs = {}  # what the user has configured for other servers is not for the hub
        self._repositories: dict[tuple[str, str, str], Repository] = {}

    def locate(self, path: str) -> tuple[Repository, str]:
        """A path's repository, and its place in that."""
        if not (parts := _PATH.fullmatch(self._strip_protocol(path))):
            raise OSError(errno.EINVAL, "an address on the hub has the form hf://datasets/OWNER/NAME/PATH")
        key = parts[2] or "model", parts[3], unquote(parts[4] or "main")
        if key not in self._repositories:
            self._repositories.setdefault(key, Repository(self._web, *key))
        return self._repositories[key], parts[5] or ""

    def request_range(self, path: str, start: int, stop: int) -> Answer:
        repository, inside = self.locate(path)
        return repository.request_range(inside, start, stop)

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        (repository, inside), path = self.locate(path), self._strip_protocol(path)
        found = [_info(f"{path}/{name}", size) for name, size in repository.listing(inside).items()]
        found = [self.info(path)] if inside and not found else found
        return found if detail else [info["name"] for info in found]

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        repository, inside = self.locate(path)
        folder, name = posixpath.split(inside)
        listing = repository.listing(folder)
        if inside and name not in listing:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return _info(self._strip_protocol(path), listing.get(name))

    def exists(self, path: str, **_: Any) -> bool:
        repository, inside = self.locate(path)
        return repository.is_file(inside) or self.isdir(path)

    def isdir(self, path: str) -> bool:
        """Unlike fsspec's, this lets a refusal through."""
        try:
            return self.info(path)["type"] == "directory"
        except FileNotFoundError:
            return False

    def rm_file(self, path: str) -> None:
        repository, inside = self.locate(path)
        folder, name = posixpath.split(inside)
        repository.commits.remove(inside, lambda: name in repository.committed(folder))


def _info(path: str, size: int | None) -> dict[str, Any]:
    return {"name": path, "size": size or 0, "type": "directory" if size is None else "file"}
