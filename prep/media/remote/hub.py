"""Repositories of the Hugging Face hub, at `hf://` URLs.

`huggingface_hub` speaks to the hub. Its file system is not used: it fetches megabytes for each small read,
lists a folder to open a file, and makes a commit of each write. The hub limits all three.
"""

import errno
import logging
import os
import posixpath
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import Lock
from typing import Any, TypeVar
from urllib.parse import unquote

from fsspec import AbstractFileSystem
from huggingface_hub import HfApi, RepoFile, errors, get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils import build_hf_headers

from prep.media.remote import http
from prep.media.remote.commits import Commits
from prep.media.remote.file import RangedReads
from prep.media.remote.transfer import Answer, PassingError, retrying
from prep.media.remote.web import Server

_Result = TypeVar("_Result")
_PATH = re.compile(
    r"((?:(dataset|space|model)s/)?+([\w.-]+/[\w.-]+)(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?)(?:/(.*))?",
    re.DOTALL,
)
_TRUSTED_FOR = 2.0  # seconds, before we ask again whether the repository has a new commit
_SIBLINGS = 3  # once so many folders have been listed side by side, the rest are listed together
_LONGEST_PAUSE = 3600.0
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
# The limit on commits is told in words alone. The headers are about another limit, which is not used up.
_RETRY_IN = re.compile(r"retry (?:this action )?in \D*(\d+) (minute|hour)")

# The size of each file in a folder by its name, and None for a folder.
_Listing = dict[str, int | None]


class Repository:
    """One revision. What is learnt about it holds until an answer shows another commit."""

    def __init__(self, server: Server, kind: str, name: str, revision: str) -> None:
        self._server, self._api = server, HfApi(os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)
        self._which: dict[str, Any] = {"repo_id": name, "repo_type": kind, "revision": revision}
        self.commits = Commits(self._create_commit, self.forget)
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
                for path, size in retrying(partial(self._ask, partial(self._tree, top, together))):
                    above, _, name = path.rpartition("/")
                    found[above][name] = size
            except FileNotFoundError:
                if not top:
                    raise
            listings.update({folder: {}, **found})
        return listings[folder]

    def _tree(self, folder: str, recursive: bool) -> list[tuple[str, int | None]]:
        entries = self._api.list_repo_tree(path_in_repo=folder, recursive=recursive, **self._which)
        return [(one.path, one.size if isinstance(one, RepoFile) else None) for one in entries]

    def _is_unchanged(self) -> bool:
        """The answer about any file names the commit, and counts against a looser limit than a listing."""
        before = self._commit
        with suppress(FileNotFoundError, PermissionError):  # a gated repository can still be listed
            retrying(partial(self._resolve, ".gitattributes"))
        self._seen_at = time.monotonic()
        return before is not None and before == self._commit

    def _resolve(self, path: str) -> str:
        """Where a file's bytes are."""
        url = hf_hub_url(filename=path, endpoint=self._api.endpoint, **self._which)
        # By default the library asks for Xet's description of a file, which lacks the CDN's address.
        found = self._ask(partial(get_hf_file_metadata, url, headers={"Accept": "*/*"}, timeout=30))
        self._note(found.commit_hash)
        return found.location

    def _note(self, commit: str | None) -> None:
        if commit:
            if commit != self._commit:
                self.forget()
            self._commit, self._seen_at = commit, time.monotonic()

    def _answer(self, url: str, start: int, stop: int) -> Answer:
        """The token goes to the hub alone."""
        is_hub = url.startswith(f"{self._api.endpoint}/")
        return self._server.answer(url, start, stop, build_hf_headers() if is_hub else {})

    def _create_commit(self, operations: Callable[[], list[Any]]) -> None:
        create = partial(self._api.create_commit, commit_message="Update files with prep", **self._which)
        retrying(partial(self._ask, lambda: create(operations=operations())))

    def _ask(self, call: Callable[[], _Result]) -> _Result:
        """One attempt at a call of the library's, whose errors become ours."""
        name, kind = self._which["repo_id"], self._which["repo_type"]
        try:
            return call()
        except errors.GatedRepoError:
            page = f"{self._api.endpoint}/{f'{kind}s/' * (kind != 'model')}{name}"
            cause = f"{name} is gated: ask for access at {page}, and {_LOG_IN}"
        except errors.RevisionNotFoundError:
            cause = f"{name} has no revision {self._which['revision']!r}"
        except errors.HfHubHTTPError as error:
            if not isinstance(error, errors.RepositoryNotFoundError) and error.response.status_code != 401:
                self._note(error.response.headers.get("X-Repo-Commit"))
                raise _failure(error) from None
            cause = f"the hub has no {kind} {name}, or it is private: check the name, and {_LOG_IN}."
            cause += " A repository to write to must be created first"
        except errors.OfflineModeIsEnabled:
            raise OSError(errno.ENETDOWN, "HF_HUB_OFFLINE is set") from None
        except ValueError:
            raise
        except Exception as error:  # the library's HTTP client, and so its errors, change between releases
            raise PassingError(f"the hub was not reached: {error}") from error
        raise OSError(errno.EACCES, cause)


def _failure(error: errors.HfHubHTTPError) -> Exception:
    status, said = error.response.status_code, error.server_message or ""
    cause = f"the hub answered {status}" + f" ({said})" * bool(said)
    if status == 404 and error.response.request.method != "POST":
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    if status not in http.TRY_AGAIN:
        return OSError(errno.EACCES if status == 403 else errno.EIO, cause)
    pause = http.asked_pause(error.response.headers)
    if words := _RETRY_IN.search(said):
        pause = max(pause, int(words[1]) * {"minute": 60, "hour": 3600}[words[2]])
    if pause > _LONGEST_PAUSE:
        return OSError(errno.EIO, f"{cause}, and to wait {pause:,.0f} s")
    if pause >= 60:
        logging.getLogger("prep").warning("Waiting %.0f minutes, because %s.", pause / 60, cause)
    return PassingError(cause, pause)


class HubFileSystem(RangedReads, AbstractFileSystem):
    protocol, cachable = "hf", False

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._server = Server(http.Client())
        self._repositories: dict[tuple[str, str, str], Repository] = {}

    def locate(self, path: str) -> tuple[Repository, str]:
        """A path's repository, and its place in that."""
        if not (parts := _PATH.fullmatch(self._strip_protocol(path))):
            raise OSError(errno.EINVAL, "an address on the hub has the form hf://datasets/OWNER/NAME/PATH")
        key = parts[2] or "model", parts[3], unquote(parts[4] or "main")
        if key not in self._repositories:
            self._repositories.setdefault(key, Repository(self._server, *key))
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
