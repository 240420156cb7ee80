"""The rows of a new run, under the numbers that they have in the dataset."""

from array import array
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from prep.build.identity import Source
from prep.build.plan import Plan, Run
from prep.build.work import PASSING, Failure
from prep.manifest.manifest import Manifest
from prep.values import Record, Rejection, Unselected

# A record comes with its clip number, or with None when it is a whole row as the manifest gives it.
Row = tuple[Record, int | None] | Failure


class NewRows:
    """The manifest's rows that no earlier run has, so a manifest that grew can be appended."""

    def __init__(self, plan: Plan, manifest: Manifest, source: Source) -> None:
        self.identities = array("Q")
        self.unselected = self.known = 0
        self._plan, self._manifest = plan, manifest
        self._earlier = [run for run in plan.runs if run.source.media_root == source.media_root]

    def __iter__(self) -> Iterator[Row]:
        known = _Matcher(self._plan, self._earlier) if self._earlier else None
        first, run = self._plan.rows, len(self._plan.runs)
        for row, identity in self._manifest.identified_rows():
            if known and identity and known.take(identity) is not None:
                self.known += 1
                continue
            number = first + len(self.identities)
            self.identities.append(identity)
            if isinstance(row, Unselected):
                self.unselected += 1
            else:
                yield _numbered(row, number, run)


def retried_rows(
    plan: Plan, manifest: Manifest, source: Source, failures: Callable[[], Iterable[Failure]]
) -> Iterator[Row]:
    """What failed for a passing reason. Rows that this manifest has are looked for afresh."""
    run, cut = len(plan.runs), plan.runs[0].settings.recipe.cut != "none"

    def is_whole_row(failure: Failure) -> bool:
        return not (cut and failure.path and failure.sample.clip is not None)

    waiting = np.zeros(plan.rows, bool)
    for failure in failures():
        if failure.reason in PASSING and is_whole_row(failure):
            waiting[failure.sample.rows] = True
    related = [
        earlier
        for earlier in plan.runs
        if source.fingerprint == earlier.source.fingerprint or source.media_root == earlier.source.media_root
    ]
    if waiting.any():
        matcher = _Matcher(plan, related)
        for row, identity in manifest.identified_rows():
            number = matcher.take(identity)
            if number is not None and waiting[number] and not isinstance(row, Unselected):
                waiting[number] = False
                yield _numbered(row, number, run)
    for failure in failures():
        source_name, start, end, rows, captions, extra, clip, _ = failure.sample
        for at, number in enumerate(rows):
            if failure.reason not in PASSING or (is_whole_row(failure) and not waiting[number]):
                continue
            if failure.path:
                fields = failure.path, captions[at], start, end, extra[at], failure.member
                yield Record(number, source_name, *fields), clip
            else:  # another manifest's row, whose media was never found: it stays rejected
                yield failure._replace(run=run)


def _numbered(row: Record | Rejection, number: int, run: int) -> Row:
    if row.row != number:
        row = row._replace(row=number)
    return (row, None) if isinstance(row, Record) else Failure.of_row(row, run)


class _Matcher:
    """Finds a row's number by its identity. Rows that are alike are matched in turn, each once."""

    def __init__(self, plan: Plan, runs: list[Run]) -> None:
        identities = np.concatenate([plan.identities(run) for run in runs])
        numbers = np.concatenate([np.arange(run.rows, dtype=np.uint32) + run.first_row for run in runs])
        order = np.argsort(identities, kind="stable")
        self._identities, self._numbers = identities[order], numbers[order]
        self._taken = np.zeros(len(order) + 1, np.uint32)

    def take(self, identity: int) -> int | None:
        first = int(self._identities.searchsorted(np.uint64(identity)))
        at = first + int(self._taken[first])
        if at >= len(self._identities) or int(self._identities[at]) != identity:
            return None
        self._taken[first] += 1
        return int(self._numbers[at])
