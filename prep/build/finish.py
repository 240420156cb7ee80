"""Publishing the dataset, once every shard has its receipt."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from prep.build import cuts, receipts
from prep.build.budget import Rejections
from prep.build.plan import FOLDER, Plan
from prep.build.survey import advice
from prep.build.work import Failure
from prep.dataset.commit import publish_dataset, write_rejections
from prep.dataset.info import INFO_FILE, REJECTED_FILE, Counts, DatasetInfo
from prep.dataset.store import PARTIAL
from prep.errors import PrepError
from prep.text.pretrained import pretrained_files
from prep.text.tokenizer import Tokenizer
from prep.values import Rejection

_SORTED_AT_ONCE = 200_000


def publish(plan: Plan, tokenizer: Tokenizer) -> DatasetInfo | None:
    """None while other parts have shards to build."""
    store, settings = plan.store, plan.runs[0].settings
    if len(receipts.numbers_with_receipts(plan)) < plan.shard_count:
        return None
    counts = Counter(rows=plan.rows, unselected=sum(run.unselected for run in plan.runs))
    shards = []
    versions: dict[str, dict[str, None]] = {}  # libraries may be upgraded between two commands
    for receipt in receipts.all_receipts(plan):
        counts.update(receipt.counts)
        if receipt.shard:
            shards.append(receipt.shard)
            for library, version in receipt.versions.items():
                versions.setdefault(library, {})[version] = None
    store.remove(cuts.FOLDER)
    for folder in ("", f"{FOLDER}/", "shards/"):
        for name in store.sizes(folder.rstrip("/")):
            if name.endswith(PARTIAL):
                store.remove(folder + name)
    if not shards:
        raise _give_up(plan)
    info = DatasetInfo(
        recipe=settings.recipe,
        decoder=settings.decoder,
        device=settings.device.partition(":")[0],
        versions={library: ", ".join(seen) for library, seen in versions.items()},
        counts=Counts.model_validate(counts),
        shards=shards,
    )
    files = pretrained_files(settings.recipe, tokenizer)
    return publish_dataset(store, info, files, _in_order(receipts.standing_failures(plan)))


def stop_early(plan: Plan, why: str, unrecorded: Iterable[Failure] = ()) -> PrepError:
    """Lists the rejections so far, unless that would change a published dataset."""
    if plan.store.exists(INFO_FILE):
        return PrepError(why)
    failures = (failure for source in (receipts.standing_failures(plan), unrecorded) for failure in source)
    write_rejections(plan.store, _in_order(failures))
    return PrepError(f"{why} See {plan.store.url(REJECTED_FILE)}")


def _give_up(plan: Plan) -> PrepError:
    """With no sample there is nothing to keep, so the plan goes and a corrected command starts afresh."""
    rejections, source = Rejections(), plan.runs[-1].source
    for failure in receipts.standing_failures(plan):
        rejections.add(failure)
    if rejections.count:
        remedy = advice(rejections.commonest, source.media_root)
        error = stop_early(plan, f"no sample was written: {rejections.describe()}{remedy}")
    else:
        error = PrepError(f"no sample was written: {source.name} has no rows")
    if not plan.store.exists(INFO_FILE):
        plan.store.remove(receipts.FOLDER)
        plan.erase()
    return error


def _in_order(failures: Iterable[Failure]) -> Iterator[Rejection]:
    rejections = (rejection for failure in failures for rejection in failure.rejections())
    while chunk := sorted(islice(rejections, _SORTED_AT_ONCE), key=lambda rejection: rejection.row):
        yield from chunk
