"""The steps of one command in a folder: plan what is new, build what is missing, publish."""

from prep.builder import receipts
from prep.builder.context import Context
from prep.builder.plan.identity import RowOrigin
from prep.builder.plan.inherited import CopiedPart, fence_of
from prep.builder.plan.planner import Planner
from prep.builder.plan.stored import Plan, planning_file
from prep.builder.publish import publish
from prep.builder.receipts import read_state
from prep.builder.schedule import build_shards
from prep.dataset.commit import published_info
from prep.dataset.info import DatasetInfo
from prep.dataset.lock import DatasetLock
from prep.errors import DatasetError, UsageError
from prep.values import Part


def run_pipeline(context: Context, lock: DatasetLock) -> tuple[DatasetInfo | None, int]:
    """The dataset, or None when other parts have still to finish, and how many samples were written."""
    source, execution = RowOrigin.of(context.manifest), context.execution
    with lock.alone():
        plan = Plan(lock.store)
        CopiedPart(plan).require_sound()
        _require_whole(plan)
        is_new = not plan.plannings or _is_new_source(plan, context, source)
        # An append knows rows by their media's ids, so it waits for what is planned already. Parts cannot
        # wait for each other: the first to come plans, and the others join it.
        is_busy = execution.append and bool(plan.plannings) and bool(read_state(plan, Part()).pending)
        waits = is_busy and execution.own_part.of == 1
        resumed_retry = _is_in_retry(plan)
        if not waits and (is_new or (execution.append and not is_busy)):
            Planner(plan, context, source).add_rows(is_new)
    built = build_shards(plan, context, lock)
    if waits:
        Planner(plan, context, source).add_rows(is_new)
        built += build_shards(plan, context, lock)
    if execution.retry_rejected and not resumed_retry:
        if read_state(plan, execution.own_part).rejections.any_can_pass:
            Planner(plan, context, source).add_retry()
            built += build_shards(plan, context, lock)
        else:
            context.progress.note("No row was rejected for a reason that can pass")
    with lock.alone():
        return publish(lock, context.tokenizer, context.manifest.advice), built


def _is_new_source(plan: Plan, context: Context, source: RowOrigin) -> bool:
    """Whether no planning had these rows. Raises `UsageError` for a command that cannot go on from here."""
    began, execution = f"{plan.store.root} was begun with other", context.execution
    if changes := plan.settings.changes(context.settings):
        raise UsageError(f"{began} settings: {'; '.join(changes)}. Restore them, or use a new folder")
    if (execution.append or execution.retry_rejected) and (fence := fence_of(plan)) and fence.refusal:
        raise UsageError(fence.refusal)
    any_root = execution.retry_rejected and not execution.append
    origins = [planning.source for planning in plan.plannings[::-1]]
    nearest = min(origins, key=lambda origin: len(origin.changes(source, any_root=any_root)))
    changes = nearest.changes(source, any_root=any_root)
    if changes and not execution.append:
        raise UsageError(f"{began} rows: {'; '.join(changes)}. {nearest.remedy(source)}")
    return bool(changes)


def _is_in_retry(plan: Plan) -> bool:
    if not plan.plannings or not (last := plan.plannings[-1]).retried:
        return False
    return not set(last.shards) <= set(receipts.numbers_with_receipts(plan))


def _require_whole(plan: Plan) -> None:
    """A plan without its last planning looks sound. It would publish less, or give old shards new rows."""
    info = published_info(plan.store) if plan.plannings else None
    numbers = receipts.written_numbers(plan.store) | {int(one.stem) for one in (info.shards if info else ())}
    if (info and info.counts.rows > plan.rows) or max(numbers, default=-1) >= plan.shard_count:
        lost = plan.store.url(planning_file(len(plan.plannings), "json"))
        raise DatasetError(f"{lost} is missing: restore it, or build into a new folder")
