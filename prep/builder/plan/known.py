"""Which rows of a manifest a dataset has seen, for an append and for a retry.

A row is known by its media's id, its span and its caption. Media is read only when that can decide: the span
and caption are known, and the file is not the one that was read at that place before. A row without readable
media has only its name to be known by.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing
from itertools import islice
from typing import Any

import numpy as np

from prep.builder.plan.digests import UNKNOWN, Digests, Row, stamp_now, with_all_names
from prep.builder.plan.grouping import Grouping
from prep.builder.plan.identity import RowOrigin
from prep.builder.plan.namesakes import Namesakes
from prep.builder.plan.stored import Plan, Planning
from prep.builder.plan.tasks import MediaTask
from prep.builder.plan.upgrade import NAME_ONLY, SEEN
from prep.builder.receipts import media_key, numbers_with_receipts, seen_rows, standing_rejections
from prep.errors import MediaError, Reason
from prep.manifest.manifest import Manifest
from prep.manifest.rows import Record, Rejection, Unselected
from prep.media.identity import Identity
from prep.media.locations import is_url
from prep.media.ref import MediaRef

# Runs the tasks that a function gives, which it may call twice, and gives their outcomes.
Ask = Callable[[Callable[[], Iterable[MediaTask]]], AbstractContextManager[Iterable[tuple[Any, Any, Any]]]]

_ANOTHER_NAME = 2**32 - 1  # the `row` of a note that a known row was met again, under another name or stamp
_MASK = 2**64 - 1


class KnownRows:
    """`checked` turns a record that the recipe filters out into its rejection."""

    def __init__(
        self, plan: Plan, manifest: Manifest, source: RowOrigin, checked: Callable[[Row], Row], ask: Ask
    ) -> None:
        self.flags = bytearray()  # for each row of the manifest
        self.new = self.waiting = 0  # the waiting ones are known, but were rejected or are not built yet
        self.notes: list[tuple[int, ...]] = []  # of `SEEN`, so that no media has to be read a second time
        self._manifest, self._checked, self._digests = manifest, checked, Digests()
        self._names = _Names(plan, source, seen := seen_rows(plan))
        self._namesakes = Namesakes(plan, manifest)
        everything = np.concatenate(seen)
        read = everything[everything["media"] != 0]
        self._texts, self._contents = np.unique(read["text"]), np.unique(_mixed(read["text"], read["media"]))
        self._at_places = np.unique(_mixed(read["text"], read["place"]))
        self._files, first = np.unique(
            _mixed(read["stamp"].astype(np.uint64), read["place"]), return_index=True
        )
        self._media_of_files = read["media"][first]
        del seen, everything, read

        self._doubts: dict[int, tuple[int, int, int, int, bool]] = {}
        with closing(Grouping()) as unread:
            self._sort_out(unread)
            if len(unread):
                self._read(unread, ask)
        for record, name, identity in self._namesakes.same(ask):
            self.flags[record.row] = True
            if identity:
                self._note(name, *self._digests.of(record), identity)
        self.new -= sum(self.flags)

    def _sort_out(self, unread: Grouping) -> None:
        rows = with_all_names(self._manifest, self._names.roots)
        with ThreadPoolExecutor(32) as threads:
            while chunk := list(islice(rows, 1024)):
                media = list({row.media for row, *_ in chunk if isinstance(row, Record)})
                are_local = all(one.member or one.needs_download or not one.is_remote for one in media)
                stamps = dict(zip(media, (map if are_local else threads.map)(stamp_now, media), strict=True))
                for row, name, names in chunk:
                    if isinstance(row, Unselected):
                        self.flags.append(False)
                        continue
                    self.new += 1
                    stamp = stamps[row.media] if isinstance(row, Record) else None
                    self.flags.append(self._is_known(self._checked(row), name, names, stamp, unread))

    def _is_known(self, row: Row, name: int, names: list[int], stamp: int | None, unread: Grouping) -> bool:
        """False too for a row that is left in doubt."""
        if isinstance(row, Record):
            text, place = self._digests.of(row)
            at = _find(self._files, _mixed(stamp, place)) if place and stamp not in (None, UNKNOWN) else None
            if (
                at is not None
                and _find(self._contents, _mixed(text, int(self._media_of_files[at]))) is not None
            ):
                return True
        if self._names.waiting.take(names) is not None:
            self.waiting += 1
            return True
        is_named, released = self._names.related.take(names) is not None, self._names.released(names)
        if isinstance(row, Rejection):
            return is_named or released is not None
        is_named = is_named or _find(self._at_places, _mixed(text, place)) is not None
        if stamp is None:
            return is_named or released is not None
        if released is not None:
            if self._namesakes.is_unchanged(row, released):
                return True
            self._namesakes.add(row, name, released)
        if at is None and _find(self._texts, text) is not None:
            self._doubts[row.row] = name, text, place, stamp, is_named
            unread.add([row])
        return False

    def _read(self, unread: Grouping, ask: Ask) -> None:
        def tasks() -> Iterator[MediaTask]:
            """One sample stands for all the rows of its media."""
            for task in unread.tasks(None):
                rows = [row for sample in task.items for row in sample.rows]
                yield task._replace(items=[task.items[0]._replace(rows=rows, asks="identity")])

        with ask(tasks) as outcomes:
            for _, sample, found in outcomes:
                for row in sample.rows:
                    name, text, place, stamp, is_named = self._doubts.pop(row)
                    if isinstance(found, MediaError):
                        self.flags[row] = is_named and found.reason is Reason.MISSING
                    elif _find(self._contents, _mixed(text, media_key(found.media_id))) is not None:
                        self.flags[row] = True
                        self._note(name, text, place, found._replace(stamp=max(stamp, 0)))

    def _note(self, name: int, text: int, place: int, identity: Identity) -> None:
        self.notes.append((_ANOTHER_NAME, identity.stamp, name, text, place, media_key(identity.media_id)))


def retried_rows(plan: Plan, manifest: Manifest, source: RowOrigin) -> Iterator[tuple[Row, int]]:
    """What failed for a passing reason, with its name. Rows that this manifest has are looked for afresh."""
    cut = plan.settings.recipe.cut != "none"

    def is_whole_row(rejection: Rejection) -> bool:
        return not (cut and rejection.record and rejection.record.clip is not None)

    waiting, has_clips = np.zeros((2, plan.rows), bool)
    for rejection in standing_rejections(plan):
        if rejection.can_pass:
            (waiting if is_whole_row(rejection) else has_clips)[rejection.row] = True
    seen = seen_rows(plan)
    names, everything = _Names(plan, source, seen), np.concatenate(seen)
    media: dict[int, MediaRef] = {}  # where this manifest has it, for the rows whose clips wait
    for row, name, all_names in with_all_names(manifest, names.roots):
        if isinstance(row, Unselected) or (number := names.waiting.take(all_names)) is None:
            continue
        if has_clips[number] and isinstance(row, Record):
            media[number] = row.media
        if waiting[number]:
            waiting[number] = False
            yield row._replace(row=number), name

    # Another batch may have brought its own file of that name since, and that is not this row's media.
    places, digests = np.unique(everything["place"][everything["media"] != 0]), Digests()
    for rejection in standing_rejections(plan):
        if not rejection.can_pass or (is_whole_row(rejection) and not waiting[rejection.row]):
            continue
        if (record := rejection.record) and waiting[rejection.row] and rejection.reason is Reason.MISSING:
            record = record if _find(places, digests.of(record)[1]) is None else None
        yield record._replace(media=media.get(rejection.row, record.media)) if record else rejection, 0


class _Names:
    """The dataset's rows by their names, in the plannings whose manifests this one may continue."""

    def __init__(self, plan: Plan, source: RowOrigin, seen: list[np.ndarray]) -> None:
        # Remote archives cannot be compared, so those in two places are taken to be different ones.
        self.roots = sorted({root for one in plan.plannings if not is_url(root := one.source.media_root)})
        pairs = list(zip(plan.plannings, seen, strict=True))

        def among(wanted: Callable[[Planning], bool]) -> np.ndarray:
            return np.concatenate([np.empty(0, SEEN), *(rows for one, rows in pairs if wanted(one))])

        waits = np.zeros(plan.rows + 1, bool)
        waits[[one.row for one in standing_rejections(plan, strict=False) if one.can_pass]] = True
        for task in plan.tasks(set(range(plan.shard_count)) - set(numbers_with_receipts(plan))):
            waits[[row for sample in task.items for row in sample.rows]] = True
        related = among(lambda one: _continues(source, one.source) and not one.retried)
        is_waiting = waits[np.minimum(related["row"], plan.rows)]
        self.waiting, self.related = _Matcher(related[is_waiting]), _Matcher(related[~is_waiting])
        here = among(lambda one: one.source.media_root == source.media_root)
        elsewhere = among(lambda one: one.source.media_root != source.media_root)
        self._released = [_Matcher(rows[rows["text"] == NAME_ONLY]) for rows in (here, elsewhere)]

    def released(self, names: list[int]) -> int | None:
        """A row of that name that was planned before media had ids, from this media root if possible."""
        here, elsewhere = self._released
        return elsewhere.take(names) if (found := here.take(names)) is None else found


def _continues(source: RowOrigin, earlier: RowOrigin) -> bool:
    gone = not is_url(earlier.media_root) and not os.path.exists(earlier.media_root)
    return gone or source.fingerprint == earlier.fingerprint or source.media_root == earlier.media_root


class _Matcher:
    """Finds a row's number by any of its names. Rows that are alike are matched in turn, each once."""

    def __init__(self, seen: np.ndarray) -> None:
        order = np.argsort(seen["name"], kind="stable")
        self._names, self._rows = seen["name"][order], seen["row"][order]
        self._taken = np.zeros(len(order), np.uint32)

    def take(self, names: list[int]) -> int | None:
        for name in names if len(self._names) else ():
            if (first := _find(self._names, name)) is not None:
                at = first + int(self._taken[first])
                if at < len(self._names) and self._names[at] == name:
                    self._taken[first] += 1
                    return int(self._rows[at])
        return None


def _mixed(one: Any, other: Any) -> Any:
    """One digest of two, for numbers or for arrays."""
    return (one * 0x9E3779B97F4A7C15 + other) & _MASK


def _find(rising: np.ndarray, value: int) -> int | None:
    at = int(rising.searchsorted(np.uint64(value)))
    return at if at < len(rising) and rising[at] == value else None
