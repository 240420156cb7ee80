"""Where a task's bytes come from: a local file, a download, a member of a tar, or an object store."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from prep.build.work import Task
from prep.dataset.store import Store, as_os_error
from prep.errors import MediaError, Reason, UsageError
from prep.media.locations import filesystem, is_url, is_web

# An object up to this size is fetched in one request. A larger one is read in blocks, where it is needed.
_WHOLE = 32 << 20
_BLOCK = 4 << 20


@contextmanager
def open_media(task: Task, *, download: bool) -> Iterator[str | bytes | IO[bytes]]:
    try:
        media = _find(task, download)
    except FileNotFoundError:
        raise MediaError(Reason.MISSING, "no such file") from None
    except OSError as error:
        raise MediaError(Reason.UNREADABLE, f"cannot be read: {error.strerror}") from None
    except UsageError as error:
        raise MediaError(Reason.UNREADABLE, str(error)) from None
    if isinstance(media, str | bytes):
        yield media
    else:
        with media:
            yield media


def _find(task: Task, download: bool) -> str | bytes | IO[bytes]:
    if isinstance(task.fetched, MediaError):
        raise task.fetched
    if task.fetched is not None:
        return task.fetched
    if is_web(task.path) and not download:
        raise MediaError(Reason.NEEDS_DOWNLOAD, "it is a URL: pass --download to fetch it")
    if task.member:
        offset, size = task.member
        data = Store(task.path).read_range("", offset, size) if size else b""
        if len(data) < size:
            raise MediaError(Reason.TRUNCATED, "the tar ends inside this member")
        return data
    if not is_url(task.path):
        return task.path
    with as_os_error(task.path):
        store, path = filesystem(task.path)
        file = store.open(path, "rb", block_size=_BLOCK, cache_type="blockcache")
        if file.size > _WHOLE:
            return file
        with file:
            return store.cat_file(path)
