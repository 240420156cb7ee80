"""The rows of a new planning, under the numbers that they have in the dataset."""

import os
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from prep.builder.plan.identity import RowOrigin
from prep.builder.plan.stored import Plan, Planning
from prep.manifest.manifest import Manifest
from prep.manifest.rows import Record, Rejection, Unselected
from prep.media.locations import is_url
from prep.media.parquet import ParquetCell
from prep.media.ref import MediaRef


class NewRows:
    """The manifest's rows that the dataset does not have, so that a manifest that grew can be appended."""

    def __init__(self, plan: Plan, manifest: Manifest) -> None:
        self.identities = array("Q")
        self.unselected = self.known = 0
        self._plan, self._manifest = plan, manifest

    def __iter__(self) -> Iterator[Record | Rejection]:
        plan, root = self._plan, self._manifest.media_root
        here = _Matcher(plan, [one for one in plan.plannings if one.source.media_root == root])
        elsewhere = _Matcher(plan, [one for one in plan.plannings if one.source.media_root != root])
        first = plan.rows
        for row, identity, earlier in self._manifest.identified_rows(elsewhere.roots):
            twins = elsewhere.take_each(identity, *earlier)
            if (
                first
                and identity
                and (here.take(identity) is not None or any(self._has_moved(row, twin) for twin in twins))
            ):
                self.known += 1
                continue
            number = first + len(self.identities)
            self.identities.append(identity)
            if isinstance(row, Unselected):
                self.unselected += 1
            else:
                yield row if row.row == number else row._replace(row=number)

    def _has_moved(self, row: Record | Rejection | Unselected, twin: int) -> bool:
        """A row that was built from another media root is the same one, unless the two files differ."""
        if not isinstance(row, Record):
            return True
        plannings = self._plan.plannings
        before = plannings[bisect_right(plannings, twin, key=lambda one: one.first_row) - 1]
        # The hub gives the files of all datasets the same names, and remote ones cannot be compared.
        cell, sizes = row.media.member, before.parquet_sizes
        if isinstance(cell, ParquetCell) and sizes and cell.file_size not in sizes:
            return False
        old = self._manifest.as_under(before.source.media_root, row.media.location)
        if not old or (
            row.media.location == self._manifest.media_root and self._manifest.layout != "classes"
        ):
            return True  # a name that is sought in the root's archives has no file to compare
        return not row.media.differs_from(MediaRef(old))


def retried_rows(
    plan: Plan, manifest: Manifest, source: RowOrigin, rejections: Callable[[], Iterable[Rejection]]
) -> Iterator[Record | Rejection]:
    """What failed for a passing reason. Rows that this manifest has are looked for afresh."""
    cut = plan.settings.recipe.cut != "none"

    def is_whole_row(rejection: Rejection) -> bool:
        return not (cut and rejection.record and rejection.record.clip is not None)

    def is_related(earlier: RowOrigin) -> bool:
        gone = not is_url(earlier.media_root) and not os.path.exists(earlier.media_root)
        return gone or source.fingerprint == earlier.fingerprint or source.media_root == earlier.media_root

    waiting, has_clips = np.zeros((2, plan.rows), bool)
    media: dict[int, MediaRef] = {}  # where this manifest has it, for the rows whose clips wait
    for rejection in rejections():
        if rejection.can_pass:
            (waiting if is_whole_row(rejection) else has_clips)[rejection.row] = True
    if waiting.any() or has_clips.any():
        matcher = _Matcher(plan, [one for one in plan.plannings if is_related(one.source)])
        for row, identity, earlier in manifest.identified_rows(matcher.roots):
            number = matcher.take(identity, *earlier)
            if number is not None and has_clips[number] and isinstance(row, Record):
                media[number] = row.media
            if number is not None and waiting[number] and not isinstance(row, Unselected):
                waiting[number] = False
                yield row._replace(row=number)
    for rejection in rejections():
        if rejection.can_pass and (waiting[rejection.row] or not is_whole_row(rejection)):
            # Without a record it is another manifest's row, whose media was never found. It stays rejected.
            record = rejection.record
            yield record._replace(media=media.get(rejection.row, record.media)) if record else rejection


class _Matcher:
    """Finds a row's number by its identity. Rows that are alike are matched in turn, each once."""

    def __init__(self, plan: Plan, plannings: list[Planning]) -> None:
        # Remote archives cannot be compared, so those in two places are taken to be different ones.
        self.roots = sorted({root for one in plannings if not is_url(root := one.source.media_root)})
        identities = np.concatenate([np.empty(0, np.uint64), *map(plan.identities, plannings)])
        numbers = (np.arange(one.rows, dtype=np.uint32) + one.first_row for one in plannings)
        order = np.argsort(identities, kind="stable")
        self._identities = identities[order]
        self._numbers = np.concatenate([np.empty(0, np.uint32), *numbers])[order]
        self._taken = np.zeros(len(order) + 1, np.uint32)

    def take(self, *identities: int) -> int | None:
        return next(self.take_each(*identities), None)

    def take_each(self, *identities: int) -> Iterator[int]:
        """A row is taken only when the caller asks for it."""
        for identity in identities:
            first = int(self._identities.searchsorted(np.uint64(identity)))
            at = first + int(self._taken[first])
            while at < len(self._identities) and int(self._identities[at]) == identity:
                self._taken[first] += 1
                yield int(self._numbers[at])
                at += 1
