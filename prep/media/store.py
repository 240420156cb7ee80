"""A folder of files, on a local disk or behind an fsspec URL."""

import errno
import os
import re
import shutil
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, cast

from prep.errors import UsageError
from prep.media.disk import naming, new_file, temporary_file
from prep.media.locations import absolute, as_os_error, filesystem, is_http, is_hub, is_url
from prep.media.remote.file import RemoteFile, requester
from prep.media.remote.transfer import END, Transfer

_DRAFT = re.compile(r"(.+)\.[0-9a-f]{8}\.partial")
# An object up to this size is held whole. A larger one is read where it is needed, and written in parts.
_WHOLE = 32 << 20
_FIRST_OF_MEDIA = 4 << 20
_KEPT_OF_MEDIA = 128 << 20  # a video is read twice: to index it, and to decode it
_MOST_IN_A_HUB_FOLDER = 10_000


def draft_of(name: str) -> str | None:
    """The file that a draft with this name was to become, or None when it is not a draft's name."""
    match = _DRAFT.fullmatch(name)
    return match and match[1]


class Fetched(bytes):
    """A remote file's content."""

    version: str


class Store:
    """Files by their names relative to one root. Holds nothing open, so it pickles and is thread-safe."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.root = absolute(location)
        self.remote = is_url(self.root)

    def url(self, name: str) -> str:
        return f"{self.root}/{name}" if name else self.root

    @contextmanager
    def _fs(self, name: str) -> Iterator[Any]:
        with as_os_error(self.url(name)):
            yield filesystem(self.root)[0]

    def read(self, name: str) -> bytes:
        if not self.remote:
            return Path(self.url(name)).read_bytes()
        with self._fs(name) as fs:
            return fs.cat_file(self.url(name))

    def open(self, name: str) -> IO[bytes]:
        """A file that can seek. A remote one fetches each byte about once, in order or in a few places."""
        if not self.remote:
            return open(self.url(name), "rb")
        with self._fs(name) as fs:
            return cast(IO[bytes], RemoteFile(self.url(name), requester(fs, self.url(name))))

    def fetch(self, name: str) -> bytes | IO[bytes]:
        """A remote file's bytes, or the open file when it is large. Either has the file's `version`."""
        with self._fs(name) as fs:
            file = RemoteFile(self.url(name), requester(fs, self.url(name)), _FIRST_OF_MEDIA, _KEPT_OF_MEDIA)
        if file.size > _WHOLE:
            return cast(IO[bytes], file)
        with file:
            content = Fetched(file.read())
        content.version = file.version
        return content

    def version(self, name: str) -> str:
        """What changes when a remote file does, or "" where the store does not say. Costs a request."""
        if not self.remote:
            return ""
        with self._fs(name) as fs, closing(Transfer(requester(fs, self.url(name)), 0, 1)) as transfer:
            transfer.read()  # or its connection could not be used again
            return transfer.first.version

    def require_room(self, shards: int) -> None:
        """Refuse a dataset that the store would turn away only after the work is done."""
        if is_hub(self.root) and shards > _MOST_IN_A_HUB_FOLDER:
            raise UsageError(
                f"{self.root} would get {shards:,} shards, and the hub takes {_MOST_IN_A_HUB_FOLDER:,} files"
                " in a folder: raise --shard-size, or write to a bucket"
            )

    def read_many(self, names: Sequence[str]) -> Iterator[bytes]:
        """Small files in order, several at a time where each read waits on a network."""
        if not self.remote:
            yield from map(self.read, names)
            return
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(16) as pool:
            for first in range(0, len(names), 256):
                yield from pool.map(self.read, names[first : first + 256])

    def read_range(self, name: str, offset: int, size: int) -> bytes:
        """Fewer bytes come back when the file ends sooner."""
        if self.remote:
            with self._fs(name) as fs:
                return fs.cat_file(self.url(name), start=offset, end=offset + size)
        with open(self.url(name), "rb") as file:
            file.seek(offset)
            return file.read(size)

    def chunks(self, name: str, size: int, start: int = 0, stop: int = END) -> Generator[bytes, None, None]:
        """A file, or a range of it, in pieces. A remote one comes in one request."""
        if self.remote:
            with (
                self._fs(name) as fs,
                closing(Transfer(requester(fs, self.url(name)), start, stop)) as transfer,
            ):
                yield from iter(lambda: transfer.read(size), b"")
        else:
            with open(self.url(name), "rb") as file:
                file.seek(start)
                yield from iter(lambda: file.read(min(size, stop - file.tell())), b"")

    def lines(self, name: str) -> Iterator[bytes]:
        rest = b""
        for chunk in self.chunks(name, 1 << 20):
            *lines, rest = (rest + chunk).split(b"\n")
            yield from lines
        if rest:
            yield rest

    def exists(self, name: str) -> bool:
        if not self.remote:
            return os.path.exists(self.url(name))
        with self._fs(name) as fs:
            return fs.exists(self.url(name))

    def sizes(self, folder: str = "") -> dict[str, int]:
        """The size of everything directly inside a folder, by name. A missing or hidden one is empty."""
        found = {}
        with suppress(FileNotFoundError), self.if_shown():
            if self.remote:
                with self._fs(folder) as fs:
                    own = fs._strip_protocol(self.url(folder))
                    for info in fs.ls(self.url(folder), detail=True):
                        if (path := info["name"].rstrip("/")) != own:
                            found[path.rpartition("/")[2]] = info["size"] or 0
            else:
                for entry in os.scandir(self.url(folder)):
                    with suppress(FileNotFoundError):  # another process renamed it meanwhile
                        found[entry.name] = entry.stat(follow_symlinks=False).st_size
        return found

    def if_shown(self) -> AbstractContextManager[None]:
        """For a look at what may be absent. Many web servers forbid listings, and names that they lack."""
        return suppress(*[PermissionError] * is_http(self.root))

    def write(self, name: str, data: bytes) -> None:
        with self.create(name) as file:
            file.write(data)

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        """A file to write, which appears under its name whole or not at all."""
        draft = Draft(self, name)
        try:
            yield draft.file
            draft.commit()
        finally:
            draft.discard()

    @contextmanager
    def batched(self) -> Iterator[None]:
        """On the hub, the writes made meanwhile share a few commits. Other processes see them late."""
        with ExitStack() as stack:
            if is_hub(self.root):
                with self._fs("") as fs:
                    stack.enter_context(fs.locate(self.root)[0].commits.batch())
            yield

    def remove(self, name: str) -> None:
        """Remove one file, if it is there."""
        with suppress(FileNotFoundError):
            if self.remote:
                with self._fs(name) as fs:
                    fs.rm_file(self.url(name))
            else:
                os.remove(self.url(name))

    def remove_matching(self, folder: str, pattern: str, *, drafts_only: bool = False) -> None:
        """Remove the files in a folder whose names have a form that only we write, and drafts of them."""
        for name in self.sizes(folder):
            if re.fullmatch(pattern, draft_of(name) or ("" if drafts_only else name)):
                self.remove(f"{folder}/{name}".lstrip("/"))

    def remove_if_empty(self, folder: str) -> None:
        with suppress(OSError):
            os.rmdir(self.url(folder))


class Draft:
    """A file being written: locally under a temporary name, and for an object store on the local disk."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._url = store.url(name)
        self._temporary = f"{self._url}.{os.urandom(4).hex()}.partial"
        self.file: IO[bytes]
        if is_http(store.root):
            raise OSError(errno.EROFS, "a web server can only be read", store.root)
        if store.remote:
            self.file = temporary_file()
        else:
            os.makedirs(os.path.dirname(self._url), exist_ok=True)
            self.file = new_file(self._temporary, self._url)

    def commit(self) -> None:
        self.file.flush()
        if self._store.remote:
            self._upload()
        else:
            # Without this, a power cut could leave a receipt for bytes that never reached the disk.
            with naming(self._url):
                os.fsync(self.file.fileno())
            self.file.close()  # Windows renames no file that is open
            os.replace(self._temporary, self._url)
        self.file.close()

    def _upload(self) -> None:
        size = self.file.seek(0, os.SEEK_END)
        self.file.seek(0)
        with as_os_error(self._url):
            fs, _ = filesystem(self._url)
            if is_hub(self._url):
                repository, path = fs.locate(self._url)
                repository.commits.add(path, self.file)
                return
            if not fs.async_impl:  # object stores have no folders, and would try to make a bucket
                fs.makedirs(self._url.rpartition("/")[0], exist_ok=True)
            if fs.async_impl and size <= _WHOLE:
                fs.pipe_file(self._url, self.file.read())
                return
            # Not a `with` block: that would commit a partial object when the copy fails.
            target = fs.open(self._url, "wb", autocommit=False)
            try:
                shutil.copyfileobj(self.file, target, 8 << 20)
                target.close()
                target.commit()
            except BaseException:
                with suppress(Exception):  # the first failure is the one to report
                    target.forced = True  # or closing would send what is left in its buffer
                    target.discard()  # a store bills for the parts of an upload until it is aborted
                raise

    def discard(self) -> None:
        """Drop whatever was not committed."""
        with suppress(OSError):  # closing flushes, which fails again on a full disk
            self.file.close()
        if not self._store.remote:
            with suppress(FileNotFoundError):
                os.remove(self._temporary)
