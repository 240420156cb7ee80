"""How far a build has come, from its plan and receipts."""

import re
from dataclasses import dataclass

from prep.build.budget import Rejections
from prep.build.execution import Part
from prep.build.plan import Plan
from prep.build.receipts import numbers_with_receipts, read_receipts, receipt_file
from prep.dataset.info import ShardInfo
from prep.dataset.store import PARTIAL, Store
from prep.dataset.verify import DAMAGE_FOLDER, check_shard

_SHARD_FOLDERS = ("shards", "indexes", "tables", "receipts")


@dataclass
class State:
    pending: dict[int, int]  # the planned samples of each shard that this part has still to build
    done: int  # planned samples in this part's finished shards
    captions: int  # in all samples, built or to be built
    any_built: bool
    rejections: Rejections


def read_state(plan: Plan, part: Part) -> State:
    """Also withdraws the receipts of this part's damaged shards, and clears away their unfinished files."""
    store, rejections = plan.store, Rejections()
    sizes = {shard: run.shard_size(shard) for run in plan.runs for shard in part.share(run.shards)}
    pending, captions, any_built = dict(sizes), sum(run.captions for run in plan.runs), False
    for run in plan.runs:
        for failure in filter(plan.stands, plan.failures(run)):
            rejections.add(failure)
            captions += len(failure.sample.rows)
    numbers = numbers_with_receipts(plan)
    # Listed after the receipts, so that a shard which another part finishes meanwhile is not taken for lost.
    files = {f"{top}/{name}": size for top in _SHARD_FOLDERS for name, size in store.sizes(top).items()}
    suspects = store.sizes(DAMAGE_FOLDER)
    for number, receipt in zip(numbers, read_receipts(store, numbers), strict=True):
        if receipt is None or (receipt.shard and _is_damaged(store, receipt.shard, files, suspects)):
            if number in sizes:
                store.remove(receipt_file(number))
            continue
        pending.pop(number, None)
        any_built = any_built or receipt.shard is not None
        for failure in receipt.failures:
            if plan.stands(failure):
                rejections.add(failure)
            else:
                captions -= len(failure.sample.rows)  # counted again in the retry
    for name in [*files, *(f"{DAMAGE_FOLDER}/{name}" for name in suspects)]:
        match = re.search(r"/(\d+)\.", name)
        if match and int(match[1]) in sizes and (name.endswith(PARTIAL) or name not in files):
            store.remove(name)
    return State(pending, sum(sizes.values()) - sum(pending.values()), captions, any_built, rejections)


def _is_damaged(store: Store, shard: ShardInfo, files: dict[str, int], suspects: dict[str, int]) -> bool:
    """Reading every shard would take hours, so only those that `prep verify` has named are read."""
    if files.get(shard.tar_file) != shard.bytes or not files.keys() >= {shard.index_file, shard.table_file}:
        return True
    return shard.name in suspects and check_shard(store, shard) is not None
