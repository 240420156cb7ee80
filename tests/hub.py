"""The Hugging Face hub on loopback, with a CDN on another port.

    with running_hub() as hub:
        url = hub.add("someone/clips", {"a.csv": b"..."})  # or a folder; gives hf://datasets/someone/clips

It follows the hub's docs and what `huggingface_hub` sends and expects. It takes LFS uploads, not Xet.
"""

import base64
import hashlib
import json
import re
import tempfile
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest
from huggingface_hub import constants

from tests.servers import http_server

TOKEN = "hf_loopback"
_IN_GIT = (".json", ".jsonl", ".csv", ".txt", ".md")  # the hub serves these itself, and the rest from its CDN
_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(\w+)/([^/]+)(?:/(.*))?)?")
_FILE = re.compile(r"/datasets/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")
_LFS = re.compile(r"/datasets/([^/]+/[^/]+)\.git/info/(lfs)/objects/batch()()")


@dataclass
class Repo:
    files: dict
    gated: bool = False  # anyone may list it, and only TOKEN may read it
    history: list = field(default_factory=list)  # all the files after each commit

    @property
    def commit(self):
        return hashlib.sha1(
            repr([(name, hash(data)) for name, data in self.files.items()]).encode()
        ).hexdigest()


class Hub:
    def __init__(self):
        self.repos = {}
        self.page = 1000  # entries in a page of a listing
        self.busy = Counter()  # how many of the next requests of each kind get a 429
        self.requests = Counter()  # by kind: tree, resolve, cdn, commit, preupload, lfs, paths or info
        self.served = Counter()  # bytes, by the file's path in its repository
        self.signature = 0  # raising it makes the CDN's addresses run out
        self.tokens_at_cdn = 0
        self._blobs, self._lock = {}, threading.Lock()

    def add(self, name, files=(), *, gated=False):
        if isinstance(files, Path):
            files = {
                one.relative_to(files).as_posix(): one.read_bytes()
                for one in files.rglob("*")
                if one.is_file()
            }
        self.repos[name] = Repo(dict(files), gated)
        return f"hf://datasets/{name}"

    def reset_counts(self):
        self.requests.clear()
        self.served.clear()

    def answer(self, handler):
        url = urlsplit(handler.path)
        body = handler.rfile.read(int(handler.headers["Content-Length"] or 0))
        if not (
            route := _API.fullmatch(url.path.replace("paths-info", "paths"))
            or _FILE.fullmatch(url.path)
            or _LFS.fullmatch(url.path)
        ):
            return handler.answer(404)
        name, kind, revision, path = (
            route[1],
            route[2] or "info",
            unquote(route[3] or "main"),
            unquote(route[4] or ""),
        )
        if self._is_limited(handler, kind):
            return None
        repo, known = self.repos.get(name), handler.headers["Authorization"] == f"Bearer {TOKEN}"
        if repo is None:
            return handler.answer(404, X_Error_Code="RepoNotFound") if known else handler.answer(401)
        if revision not in ("main", repo.commit):
            return handler.answer(404, X_Error_Code="RevisionNotFound")
        if repo.gated and kind == "resolve" and not known:
            return handler.answer(401, X_Error_Code="GatedRepo")
        if kind in ("preupload", "lfs", "commit") and not known:
            return handler.answer(401)
        if kind == "resolve":
            return self._resolve(handler, repo, path)
        if kind == "tree":
            return self._tree(handler, repo, path, url)
        if kind == "commit":
            return self._commit(handler, name, body)
        if kind == "preupload":
            modes = [
                (one["path"], "regular" if one["path"].endswith(_IN_GIT) else "lfs")
                for one in json.loads(body)["files"]
            ]
            return _json(
                handler,
                {
                    "files": [
                        {"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes
                    ]
                },
            )
        if kind == "lfs":
            objects = json.loads(body)["objects"]
            return _json(
                handler,
                {
                    "objects": [
                        one | {"actions": {"upload": {"href": f"{self.cdn}/{one['oid']}"}}} for one in objects
                    ]
                },
            )
        if kind == "paths":
            asked = parse_qs(body.decode())["paths"]
            return _json(handler, [one for one in _entries(repo) if one["path"] in asked])
        return _json(handler, {"id": name, "sha": repo.commit, "gated": repo.gated and "manual"})

    def answer_at_cdn(self, handler):
        url = urlsplit(handler.path)
        self.tokens_at_cdn += handler.command == "GET" and "Authorization" in handler.headers
        if handler.command == "PUT":
            self._blobs[url.path[1:]] = handler.rfile.read(int(handler.headers["Content-Length"]))
            handler.answer(200)
        elif not url.query.endswith(f"&Signature=%7E{self.signature}%2f"):
            handler.answer(403)
        elif not self._is_limited(handler, "cdn"):
            self._send(handler, parse_qs(url.query)["name"][0], self._blobs[url.path[1:]])

    def _is_limited(self, handler, kind):
        with self._lock:
            self.requests[kind] += 1
            limited = self.busy[kind] > 0
            self.busy[kind] -= limited
        if limited:
            handler.answer(
                429, RateLimit='"api";r=0;t=0', RateLimit_Policy='"fixed window";"api";q=500;w=300'
            )
        return limited

    def _send(self, handler, path, data, **headers):
        def count(size):
            with self._lock:
                self.served[path] += size * (handler.command == "GET")

        handler.answer_range(data, count, **headers)

    def _resolve(self, handler, repo, path):
        data, headers = repo.files.get(path), {"X_Repo_Commit": repo.commit}
        if data is None:
            handler.answer(404, X_Error_Code="EntryNotFound", **headers)
        elif path.endswith(_IN_GIT):
            self._send(handler, path, data, **headers)
        elif "xet-fileinfo" in (handler.headers["Accept"] or ""):
            handler.answer(200, X_Linked_Size=len(data), **headers)
        else:
            self._blobs[oid := hashlib.sha256(data).hexdigest()] = data
            location = f"{self.cdn}/{oid}?name={quote(path, safe='')}&Signature=%7E{self.signature}%2f"
            handler.answer(
                302, Location=location, X_Linked_Size=len(data), X_Linked_ETag=f'"{oid}"', **headers
            )

    def _tree(self, handler, repo, folder, url):
        query, prefix = (
            {key: value for key, (value,) in parse_qs(url.query).items()},
            f"{folder}/".lstrip("/"),
        )
        recursive, first = query.get("recursive", "").lower() == "true", int(query.get("cursor", 0))
        below = (one for one in _entries(repo) if one["path"].startswith(prefix))
        found = [one for one in below if recursive or "/" not in one["path"].removeprefix(prefix)]
        if folder and not found:
            return handler.answer(404, X_Error_Code="EntryNotFound")
        after = first + self.page
        onward = f'<{self.url}{url.path}?recursive={recursive}&cursor={after}>; rel="next"'
        return _json(handler, found[first:after], Link=onward if after < len(found) else None)

    def _commit(self, handler, name, body):
        repo = self.repos[name]
        with self._lock:
            files = dict(repo.files)
            for line in map(json.loads, body.splitlines()):
                kind, value = line["key"], line["value"]
                if kind == "file":
                    files[value["path"]] = base64.b64decode(value["content"])
                elif kind == "lfsFile":
                    files[value["path"]] = self._blobs[value["oid"]]
                elif kind == "deletedFile" and files.pop(value["path"], None) is None:
                    return handler.answer(404, X_Error_Code="EntryNotFound")
            repo.files = files
            repo.history.append(dict(files))
        return _json(
            handler,
            {"commitUrl": f"{self.url}/datasets/{name}/commit/{repo.commit}", "commitOid": repo.commit},
        )


def _entries(repo):
    folders = {path[:at] for path in repo.files for at, letter in enumerate(path) if letter == "/"}
    sizes = [(path, "directory", 0) for path in sorted(folders)]
    sizes += [(path, "file", len(data)) for path, data in sorted(repo.files.items())]
    return [{"type": kind, "path": path, "size": size, "oid": "0" * 40} for path, kind, size in sizes]


def _json(handler, value, **headers):
    handler.answer(200, json.dumps(value).encode(), Content_Type="application/json", **headers)


@contextmanager
def running_hub(token=TOKEN):
    """This process, and those that it starts, talk to no other hub meanwhile."""
    hub, methods = Hub(), ("GET", "HEAD", "POST", "PUT")
    with (
        http_server(lambda handler: hub.answer(handler), methods) as hub.url,
        http_server(lambda handler: hub.answer_at_cdn(handler), methods) as hub.cdn,
        tempfile.TemporaryDirectory() as home,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in {"HF_ENDPOINT": hub.url, "HF_HOME": home, "HF_TOKEN": token or ""}.items():
            patch.setenv(name, value)
        for name, value in {"DISABLE_XET": True, "DISABLE_TELEMETRY": True, "OFFLINE": False}.items():
            patch.setenv(f"HF_HUB_{name}", str(int(value)))
            patch.setattr(constants, f"HF_HUB_{name}", value)
        # The library has read its variables already.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HF_TOKEN_PATH", f"{home}/token")
        patch.setattr("prep.media.locations._made", {})  # an earlier hub may have had the same port
        yield hub
