"""Ending a build: describing the dataset once every shard has its receipt, or saying why there is none."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from prep.builder import held, receipts
from prep.builder.plan import cuts
from prep.builder.plan.inherited import CopiedPart
from prep.builder.plan.stored import FOLDER, Plan
from prep.builder.plan.tasks import FALLBACK
from prep.builder.receipts import RejectionTally, standing_rejections
from prep.dataset.commit import commit, list_rejections
from prep.dataset.info import INFO_FILE, REJECTED_FILE, Counts, DatasetInfo
from prep.dataset.lock import DatasetLock
from prep.errors import PrepError, Reason
from prep.manifest.rows import Rejection
from prep.text.pretrained import pretrained_files
from prep.text.tokenizer import Tokenizer

_SORTED_AT_ONCE = 200_000


def publish(lock: DatasetLock, tokenizer: Tokenizer, advice: Callable[[Reason], str]) -> DatasetInfo | None:
    """None when other parts have still to finish."""
    plan = Plan(store := lock.store)
    if not plan.plannings:  # Another part found that nothing was built, and removed the plan.
        raise PrepError(f"no sample was written: see {store.url(REJECTED_FILE)}")
    copied = CopiedPart(plan)
    if len(copied.shards) + len(receipts.numbers_with_receipts(plan)) < plan.shard_count:
        return None
    counts = Counter(rows=plan.rows, unselected=sum(planning.unselected for planning in plan.plannings))
    shards = list(copied.shards)
    versions: dict[str, dict[str, None]] = {}  # libraries may be upgraded between two commands
    for receipt in receipts.all_receipts(plan):
        counts.update(receipt.counts)
        if receipt.shard:
            shards.append(receipt.shard)
            for library, version in receipt.versions.items():
                versions.setdefault(library, {})[version] = None
    plan.remove_drafts()
    store.remove_matching(FOLDER, held.FILES)
    store.remove_matching(cuts.FOLDER, cuts.FILES)
    if not shards:
        raise _give_up(plan, lock, advice)
    fallbacks = {
        name.removeprefix(FALLBACK): n for name, n in sorted(counts.items()) if name.startswith(FALLBACK)
    }
    info = DatasetInfo(
        recipe=plan.settings.recipe,
        decoder=plan.settings.decoder,
        device=plan.settings.device.partition(":")[0],
        versions={library: ", ".join(seen) for library, seen in versions.items()},
        counts=Counts.model_validate({**counts, "cpu_fallback_reasons": fallbacks}),
        history=[planning.command for planning in plan.plannings if planning.command],
        shards=shards,
    )
    rejections = chain(copied.rejections(), _in_order(standing_rejections(plan)))
    return commit(lock, copied.before(info), pretrained_files(info.recipe, tokenizer), rejections)


def stop_early(plan: Plan, lock: DatasetLock, why: str, unrecorded: Iterable[Rejection] = ()) -> PrepError:
    """Lists the rejections so far, unless that would change a published dataset."""
    if plan.store.exists(INFO_FILE):
        return PrepError(why)
    list_rejections(lock, _in_order(chain(standing_rejections(plan), unrecorded)))
    return PrepError(f"{why} See {plan.store.url(REJECTED_FILE)}")


def _give_up(plan: Plan, lock: DatasetLock, advice: Callable[[Reason], str]) -> PrepError:
    """With no sample there is nothing to keep, so the plan goes and a corrected command starts afresh."""
    tally, source = RejectionTally(), plan.plannings[-1].source
    for rejection in standing_rejections(plan):
        tally.add(rejection)
    error = PrepError(f"no sample was written: {source.name} has no rows")
    if tally.count:
        remedy = advice(tally.commonest)
        if plan.store.exists(INFO_FILE):
            remedy += " Once that is mended, pass --retry-rejected."
        error = stop_early(plan, lock, f"no sample was written: {tally.describe()}{remedy}")
    if not plan.store.exists(INFO_FILE):
        plan.store.remove_matching(receipts.FOLDER, receipts.FILES)
        plan.erase()
    return error


def _in_order(rejections: Iterator[Rejection]) -> Iterator[Rejection]:
    while chunk := sorted(islice(rejections, _SORTED_AT_ONCE), key=lambda rejection: rejection.row):
        yield from chunk
