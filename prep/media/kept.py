"""Remote media that was fetched for planning, kept on disk until it is built."""

import hashlib
import io
import os
import shutil
import threading
from contextlib import suppress

from prep.errors import MediaError
from prep.media.disk import new_file
from prep.media.ref import MediaRef

_MOST = 20 << 30


class KeptMedia:
    """Up to 20 GB, and half of the free disk. What comes after that is fetched a second time."""

    def __init__(self, scratch: str) -> None:
        self._folder = os.path.join(scratch, "kept")
        self._is_empty = not os.path.isdir(self._folder)  # an earlier step of the build may have kept some
        self._room = min(_MOST, shutil.disk_usage(scratch).free // 2)
        self._counting = threading.Lock()
        self.is_full = False

    def keep(self, media: MediaRef, path: str) -> bool:
        """Move a file in, if there is room."""
        if fits := self._reserve(0 if path.endswith(".taken") else os.path.getsize(path)):
            os.replace(path, self._path(media))
        return fits

    def fetch(self, media: MediaRef, *, all_of_it: bool, max_gb: float) -> str | MediaError | None:
        """The kept file. None when it does not fit, or is large and only some of it is needed."""
        try:
            with media.open() as opened:
                assert not isinstance(opened, str)
                source = io.BytesIO(opened) if isinstance(opened, bytes) else opened
                size = source.seek(0, os.SEEK_END)
                worth_it = isinstance(opened, bytes) or (all_of_it and size <= max_gb * 2**30)
                if not (worth_it and self._reserve(size)):
                    return None
                source.seek(0)
                draft = f"{self._path(media)}.{os.urandom(4).hex()}"
                with new_file(draft) as file:
                    shutil.copyfileobj(source, file, 8 << 20)
        except MediaError as error:
            return error
        except OSError:  # a worker then reads it in place, and reports what is wrong with it
            return None
        os.replace(draft, self._path(media))
        return self._path(media)

    def holds(self, path: str) -> bool:
        return os.path.dirname(path) == self._folder and not path.endswith(".taken")

    def take(self, media: MediaRef) -> str | None:
        """A kept file, which the caller removes or keeps again after use."""
        if self._is_empty:
            return None
        path = self._path(media)
        with suppress(FileNotFoundError):
            os.replace(path, f"{path}.taken")
            return f"{path}.taken"
        return None

    def _reserve(self, size: int) -> bool:
        os.makedirs(self._folder, exist_ok=True)
        with self._counting:
            self._is_empty = False
            fits = size <= self._room
            self._room, self.is_full = self._room - size * fits, self.is_full or not fits
            return fits

    def _path(self, media: MediaRef) -> str:
        return os.path.join(self._folder, hashlib.sha256(ascii(media).encode()).hexdigest())
