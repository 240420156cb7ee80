"""What planning notices about the media: whether it is there, and whether it moves."""

from collections import Counter, defaultdict
from contextlib import closing
from itertools import compress, repeat
from operator import attrgetter, ne
from typing import Any

from prep.builder.context import Context
from prep.builder.plan.tasks import MediaTask, PlannedSample
from prep.errors import Reason
from prep.manifest.manifest import Manifest
from prep.manifest.rows import Record, Rejection
from prep.media.files import is_video_name
from prep.media.ref import GivenBytes, MediaRef
from prep.recipe import Recipe
from prep.values import STILL_SUFFIXES, VIDEO_SUFFIXES

_TRIED = 64  # at most, of the files with each extension
_STREAMED_BYTES = 128 << 20
# Fewer animations than this share are rejected, so that a stray one does not store every photo eight times.
_MOVING_SHARE = 0.05
_EITHER = ("", ".apng", ".avif", ".gif", ".webp")  # these names do not say whether the media moves
_KNOWN = STILL_SUFFIXES | VIDEO_SUFFIXES


class Survey:
    def __init__(self, manifest: Manifest, download: bool) -> None:
        self._manifest, self._download = manifest, download
        self._found = False
        self._absent: tuple[Reason, str] | None = None
        self._next_request = 0.0
        self._last: MediaRef | None = None
        # By extension: how many files there are, and some that are spread evenly over them.
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, list[MediaRef]] = defaultdict(list)
        self._strides: dict[str, int] = defaultdict(lambda: 1)
        self.rows = 0  # that were looked for, until one was found
        self.member_types: set[type] = set()
        self.moving: MediaRef | None = None  # one of those that made `moves` true

    def see(self, rows: list[Record | Rejection]) -> None:
        for row in rows:
            if self._found:
                break
            self._look_for(row)
        every = [row.media for row in rows if type(row) is Record]
        others = list(compress(every, map(ne, every, [self._last, *every])))
        self._last = every[-1] if every else self._last
        names = [media.name if media.member or "?" in media.location else media.location for media in others]
        self.member_types |= {*map(type, filter(None, map(attrgetter("member"), others)))}
        if names and all(map(str.endswith, names, repeat(usual := _extension(names[0])))) and usual:
            self._take_examples(usual, others)
            return
        extensions = list(map(_extension, names))
        for extension in dict.fromkeys(extensions):
            self._take_examples(extension, list(compress(others, map(extension.__eq__, extensions))))

    def nothing_found(self) -> str | None:
        """A message, when there were media to look for and none was there."""
        if self._found or not self._absent:
            return None
        reason, example = self._absent
        remedy = self._manifest.advice(reason)
        return f"found none of the media of {self._manifest.name}. The first: {example}.{remedy}"

    def moves(self, context: Context, recipe: Recipe) -> bool:
        """Whether samples need several frames. Some files are opened, or else their names count."""
        videos = [
            extension
            for extension in self._counts
            if extension in VIDEO_SUFFIXES and extension not in _EITHER
        ]
        for most, extensions in ((1, videos), (_TRIED, list(self._counts))):
            kinds = self._kinds(context, recipe, {one: self._examples[one][:most] for one in extensions})
            moving = 0.0
            for extension in extensions:
                found = kinds[extension] or self._by_name(extension)
                movers = [media for media, kind in found if kind != "still"]
                self.moving = movers[0] if movers else self.moving
                if movers and extension in videos and (kinds[extension] or most > 1):
                    return True
                moving += self._counts[extension] * len(movers) / max(len(found), 1)
        return moving >= _MOVING_SHARE * self._counts.total() > 0

    def _look_for(self, row: Record | Rejection) -> None:
        if isinstance(row, Rejection):
            if row.reason is Reason.MISSING:
                self.rows += 1
                self._absent = self._absent or (row.reason, row.message)
            return
        self.rows += 1
        if (media := row.media).needs_download:
            self._found = self._download
            self._absent = self._absent or (Reason.NEEDS_DOWNLOAD, f"{media.location} is a URL")
        elif not media.is_remote or self.rows >= self._next_request:
            self._next_request = self.rows * 1.02  # a store is asked about ever fewer of the rows
            self._found = media.exists()
            self._absent = self._absent or (Reason.MISSING, f"{media.location}: no such file")

    def _take_examples(self, extension: str, files: list[MediaRef]) -> None:
        examples, before, at = self._examples[extension], self._counts[extension], 0
        while (at := at + -(before + at) % self._strides[extension]) < len(files):
            examples.append(files[at])
            at += 1
            if len(examples) > _TRIED:
                examples[:], self._strides[extension] = examples[::2], 2 * self._strides[extension]
        self._counts[extension] += len(files)

    def _by_name(self, extension: str) -> list[tuple[MediaRef, str]]:
        are_stills = self._manifest.stills and not any(map(is_video_name, self._counts))
        is_still = extension in STILL_SUFFIXES or (extension in _EITHER and are_stills)
        is_stray = not extension and len(self._counts) > 1  # it is taken to be like the others
        return [(self._examples[extension][0], "still" if is_still or is_stray else "video")]

    def _kinds(self, context: Context, recipe: Recipe, examples: dict[str, list[MediaRef]]) -> dict[str, Any]:
        """By extension, each example that could be opened, with its kind."""
        extensions, kinds = list(examples), defaultdict[str, list[Any]](list)
        tasks = [
            MediaTask(media, [PlannedSample("", None, None, [number, place], [], [], asks="kind")])
            for number, extension in enumerate(extensions)
            for place, media in enumerate(dict.fromkeys(examples[extension]))
            if extension in _EITHER or _is_at_hand(media)
        ]
        if not tasks:
            return kinds
        with closing(context.runner(recipe)) as runner:
            if streamed := [task for task in tasks if task.subject.is_streamed]:
                with closing(context.passing_sweep(runner, recipe)) as sweep:
                    tasks = [task for task in tasks if not task.subject.is_streamed]
                    tasks += sweep.try_out(streamed, len(streamed), _STREAMED_BYTES)[0]
            for task, sample, kind in runner.run(tasks):
                if isinstance(kind, str):
                    kinds[extensions[sample.rows[0]]].append((task.subject, kind))
        return kinds


def _extension(name: str) -> str:
    return extension if (extension := name[name.rfind(".") :].lower()) in _KNOWN else ""


def _is_at_hand(media: MediaRef) -> bool:
    """Any other media costs a transfer or a pass over an archive, so a name that can be believed is."""
    return isinstance(media.member, GivenBytes) or (media.is_direct and not media.is_remote)
