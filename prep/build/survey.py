"""What planning notices about the media without opening any: its kind, and whether it is there."""

import os

from prep.build.work import Failure
from prep.dataset.store import Store
from prep.errors import Reason
from prep.manifest.files import suffix
from prep.manifest.manifest import Manifest
from prep.media.locations import is_url, is_web
from prep.values import STILL_SUFFIXES, Record


def media_exists(path: str) -> bool:
    return Store(path).exists("") if is_url(path) else os.path.exists(path)


def advice(reason: Reason, media_root: str) -> str:
    """What to do when every row fails for this reason."""
    return {
        Reason.MISSING: f" Names are looked for under {media_root}; --media-root names another folder.",
        Reason.NEEDS_DOWNLOAD: " Pass --download to fetch URLs, or --media-root if you have the files.",
    }.get(reason, "")


class Survey:
    def __init__(self, manifest: Manifest, download: bool) -> None:
        self._manifest, self._download = manifest, download
        self._only_stills = True
        self._found = False
        self._absent: tuple[Reason, str] | None = None
        self._next_request = 0.0
        self.rows = 0

    def see(self, record: Record) -> None:
        self.rows += 1
        if self._only_stills:
            name = record.source if record.member else record.path
            self._only_stills = suffix(name.partition("?")[0] if is_url(name) else name) in STILL_SUFFIXES
        if self._found:
            return
        if is_web(record.path):
            self._found = self._download
            self._absent = self._absent or (Reason.NEEDS_DOWNLOAD, f"{record.path} is a URL")
        elif not is_url(record.path) or self.rows >= self._next_request:
            self._next_request = self.rows * 1.02  # a store is asked about ever fewer of the rows
            self._found = media_exists(record.path)
            self._absent = self._absent or (Reason.MISSING, f"{record.path}: no such file")

    def see_failure(self, failure: Failure) -> None:
        if failure.reason is Reason.MISSING:
            self.rows += 1
            self._absent = self._absent or (failure.reason, failure.message)

    @property
    def default_frames(self) -> int:
        return 1 if self._manifest.stills or self._only_stills else 8

    def nothing_found(self) -> str | None:
        """A message, when there were media to look for and none was there."""
        if self._found or not self._absent:
            return None
        reason, example = self._absent
        remedy = advice(reason, self._manifest.media_root)
        return f"found none of the media of {self._manifest.name}. The first: {example}.{remedy}"
