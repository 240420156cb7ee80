"""Building on a dataset that `prep select` or `prep rewrite` copied from another.

The copy inherits its parent's plannings, emptied of their work. They say which rows were seen, so an append
adds none of those and numbers its own after them. The copied shards have no tasks and no receipts: the first
append notes them in the plan, and every later publication starts from that note.
"""

import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from prep.builder.plan import upgrade
from prep.builder.plan.stored import FOLDER, KINDS, Plan, Planning, planning_file
from prep.builder.receipts import seen_rows
from prep.dataset.commit import published_info
from prep.dataset.info import MARKS, Counts, DatasetInfo
from prep.dataset.lock import DatasetLock
from prep.dataset.reader import Selection
from prep.dataset.verify import DAMAGE_FOLDER, check_shard
from prep.errors import DatasetError, PrepError, UsageError
from prep.manifest.rows import Rejection
from prep.media.store import Store
from prep.progress import Progress

if TYPE_CHECKING:
    from prep.builder.fence import Gate

_COPIED = f"{FOLDER}/copied.json"  # dataset.json as it was before the first append
_REJECTED = f"{FOLDER}/copied.failures"


def lineage(reader: Selection) -> tuple[Plan, list[Planning]]:
    """The plan that numbered the dataset's rows, and those of its plannings that added published rows."""
    plan, info = Plan(reader.whole.store), reader.whole.info
    if info.selection and not plan.plannings:  # The first release's selections name only their parent.
        with suppress(PrepError, RecursionError):
            parent = Selection(info.selection["from"])
            if parent.recipe == info.recipe and parent.info.counts.rows >= info.counts.rows:
                plan, _ = lineage(parent)
    return plan, [one for one in plan.plannings if one.rows and one.first_row < reader.info.counts.rows]


def inherit(reader: Selection, new: Store, shards: int, settings: dict[str, Any], first_row: int = 0) -> None:
    """Give a copy with this many shards the plannings behind `reader`, with some `settings` changed.

    With `first_row` they follow those that it has, and their rows are numbered from there.
    """
    plan, plannings = lineage(reader)
    if not first_row:
        new.remove_matching(FOLDER, rf"\d{{3,}}\.({'|'.join(KINDS)})")
    copy, seen = Plan(new), []
    with suppress(DatasetError):  # Only an append needs them, and will say that they are missing.
        seen = seen_rows(plan)
    adding = [one.number for one in plan.plannings if one.rows] + [len(plan.plannings)]
    for one, next_number in zip(plannings, adding[1:], strict=False):
        number, data = len(copy.plannings), b""
        if seen:  # with the notes of the retries and appends that added no row after it
            rows = np.concatenate(seen[one.number : next_number])
            rows["row"][rows["row"] < plan.rows] += first_row
            new.write(planning_file(number, "rows"), data := rows.tobytes())
        new.write(planning_file(number, "failures"), zlib.compress(b""))
        emptied = {
            "unselected": 0,
            "samples": 0,
            "captions": 0,
            "blocks": [],
            "first_shard": shards,
            "command": "",
        }
        changed = {
            "version": upgrade.VERSION,
            "number": number,
            "first_row": one.first_row + first_row,
            "rows_sha256": hashlib.sha256(data).hexdigest(),
            "settings": one.settings.model_copy(update=settings),
        }
        copy.add(one.model_copy(update=emptied | changed))


def adopt(store: Store, append: bool, progress: Progress) -> None:
    """Make a copy into a folder that `prep build` works in. Any other folder is left as it is."""
    if (
        store.exists(MARKS["build"])
        or not (info := published_info(store))
        or not (info.selection or info.view)
    ):
        return
    if info.view:
        raise UsageError(
            f"{store.root} is a view: append to its parent, or make a copy with prep select VIEW NEW"
        )
    if not append:
        raise UsageError(
            f"{store.root} is not empty, it holds a copy of {info.selection['from']}:"
            " choose a new folder, or add rows to it with --append"
        )
    with closing(DatasetLock(store, progress)) as lock, lock.alone():
        if store.exists(MARKS["build"]):
            return
        plan, _ = lineage(reader := Selection(store.root))
        if plan.store.root != store.root:
            inherit(reader, store, len(info.shards), {})
        if Plan(store).rows != info.counts.rows:
            raise UsageError(
                f"{store.root} does not say which rows {info.selection['from']} had, and that dataset or its"
                " plan/ is gone. An append could add them again, so build the new rows into a new folder"
            )
        with store.create(_REJECTED) as file:
            file.writelines(json.dumps(one.stored()).encode() + b"\n" for one in reader.rejections())
        store.write(_COPIED, info.model_dump_json().encode())
        store.write(MARKS["build"], b"")


def fence_of(plan: Plan) -> "Gate | None":
    """Only a copy can have one, and other builds start sooner without its libraries."""
    if not plan.plannings or not plan.plannings[0].first_shard:
        return None
    from prep.builder.fence import Gate

    return Gate(Selection(plan.store.root)) if published_info(plan.store) else None


class CopiedPart:
    """The shards, counts and rejections that a dataset began with. Most datasets have none."""

    def __init__(self, plan: Plan) -> None:
        self._store, self._info = plan.store, None
        if plan.plannings and plan.plannings[0].first_shard:
            try:
                self._info = DatasetInfo.model_validate_json(plan.store.read(_COPIED))
            except (FileNotFoundError, ValueError):
                raise self._damaged(_COPIED) from None
        self.shards = self._info.shards if self._info else []

    def require_sound(self) -> None:
        """A build must not pass over damage that it cannot mend. Only suspect shards are read."""
        if not self._info:
            return
        store, folders = self._store, ("shards", "indexes", "tables", DAMAGE_FOLDER)
        sizes = {f"{folder}/{name}": size for folder in folders for name, size in store.sizes(folder).items()}
        for shard in self.shards:
            note = f"{DAMAGE_FOLDER}/{shard.name}"
            whole = sizes.get(shard.tar_file) == shard.bytes and sizes.keys() >= {
                shard.index_file,
                shard.table_file,
            }
            if note in sizes or not whole:
                if problem := check_shard(store, shard):
                    raise DatasetError(
                        f"{problem}. It was copied from {self._info.selection['from']}, so a build cannot"
                        " mend it: make that copy again in a new folder, and take the shard's three files"
                        " from there"
                    )
                store.remove(note)

    def before(self, built: DatasetInfo) -> DatasetInfo:
        """The description of the whole dataset, from one that counts only what was built here."""
        if not (copied := self._info):
            return built
        sums = copied.counts.model_dump(exclude={"rows", "reasons", "cpu_fallback_reasons"})
        counts = {name: count + getattr(built.counts, name) for name, count in sums.items()}
        fallbacks = (Counter(one.counts.cpu_fallback_reasons) for one in (copied, built))
        counts["cpu_fallback_reasons"] = sum(fallbacks, Counter())
        versions = dict(copied.versions)
        for library, used in built.versions.items():
            versions[library] = ", ".join(dict.fromkeys(f"{versions.get(library, used)}, {used}".split(", ")))
        selection = copied.selection | {"shards": len(copied.shards)}
        changes = {"counts": Counts(rows=built.counts.rows, **counts), "versions": versions}
        return built.model_copy(
            update=changes | {"selection": selection, "history": copied.history + built.history}
        )

    def rejections(self) -> Iterator[Rejection]:
        """The parent's. They are listed, and never tried again."""
        try:
            for line in self._store.lines(_REJECTED) if self._info else ():
                yield from map(Rejection.restore, upgrade.rejections(json.loads(line)))
        except (FileNotFoundError, ValueError):
            raise self._damaged(_REJECTED) from None

    def _damaged(self, name: str) -> DatasetError:
        return DatasetError(
            f"{self._store.url(name)} is damaged or missing: restore it, or build into a new folder"
        )
