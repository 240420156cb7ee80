"""What planning notices about the media without opening any: its kind, and whether it is there."""

from prep.errors import Reason
from prep.manifest.files import suffix
from prep.manifest.finding import unread_archive
from prep.manifest.manifest import Manifest
from prep.manifest.rows import Record, Rejection
from prep.media.parquet import ParquetCell
from prep.values import STILL_SUFFIXES


def advice(reason: Reason, media_root: str) -> str:
    """What to do when every row fails for this reason."""
    if reason is Reason.NEEDS_DOWNLOAD:
        return " Pass --download to fetch URLs, or --media-root if you have the files."
    if reason is not Reason.MISSING:
        return ""
    if unread := unread_archive(media_root):
        return f" {unread}."
    return f" Names are looked for under {media_root}; --media-root names another folder."


class Survey:
    def __init__(self, manifest: Manifest, download: bool) -> None:
        self._manifest, self._download = manifest, download
        self._only_stills = True
        self._found = False
        self._absent: tuple[Reason, str] | None = None
        self._next_request = 0.0
        self.rows = 0
        self.member_types: set[type] = set()
        self.parquet_sizes: set[int] = set()

    def see(self, record: Record) -> None:
        self.rows += 1
        media = record.media
        self.member_types.add(type(media.member))
        if isinstance(media.member, ParquetCell):
            self.parquet_sizes.add(media.member.file_size)
        self._only_stills = self._only_stills and suffix(media.name) in STILL_SUFFIXES
        if self._found:
            return
        if media.needs_download:
            self._found = self._download
            self._absent = self._absent or (Reason.NEEDS_DOWNLOAD, f"{media.location} is a URL")
        elif not media.is_remote or self.rows >= self._next_request:
            self._next_request = self.rows * 1.02  # a store is asked about ever fewer of the rows
            self._found = media.exists()
            self._absent = self._absent or (Reason.MISSING, f"{media.location}: no such file")

    def see_rejection(self, rejection: Rejection) -> None:
        if rejection.reason is Reason.MISSING:
            self.rows += 1
            self._absent = self._absent or (rejection.reason, rejection.message)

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
