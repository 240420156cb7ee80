"""Building the shards that a plan lacks, on Ray's nodes or here, within the budget of rejections."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from itertools import chain
from typing import TYPE_CHECKING, cast

from prep.builder.assemble import Assembler
from prep.builder.blocks import BlockJob, build_blocks, choose_blocks
from prep.builder.context import Context
from prep.builder.plan.stored import Plan
from prep.builder.plan.tasks import BuiltSample, MediaTask
from prep.builder.publish import stop_early
from prep.builder.receipts import BuildState, RejectionTally, read_state
from prep.builder.repair import mended, not_mended
from prep.builder.runner import Outcomes
from prep.dataset.lock import DatasetLock
from prep.errors import Reason
from prep.recipe import noun_for

if TYPE_CHECKING:
    from prep.engines.ray import RayEngine

_THROUGH_HERE = "Every sample passes through this machine"
_HOPELESS_DOWNLOADS = 1000


class Budget:
    """`max_rejected` is a count, or below 1 a share of `rows`."""

    def __init__(
        self, max_rejected: float | None, rows: int, rejections: RejectionTally, built: bool
    ) -> None:
        self._max_rejected, self._rows, self._rejections = max_rejected, rows, rejections
        self._downloads_before = rejections.reasons[Reason.DOWNLOAD_FAILED]
        self.built = built

    def passed(self) -> str | None:
        """Why the build must stop, if it must."""
        limit, rejections = self._max_rejected, self._rejections
        if limit is not None and rejections.count > (limit * self._rows if limit < 1 else limit):
            return f"--max-rejected {limit:g} is passed: {rejections.describe()} A larger one carries on."
        failed = rejections.reasons[Reason.DOWNLOAD_FAILED] - self._downloads_before
        if not self.built and failed >= _HOPELESS_DOWNLOADS:
            return f"no download has worked: {rejections.describe()} The same command carries on."
        return None


def build_shards(plan: Plan, context: Context, lock: DatasetLock) -> int:
    """Build this part's missing shards, and count the samples that were written."""
    execution, progress, built = context.execution, context.progress, 0
    state = _tidied_state(plan, context)
    # A retry is there to lower the count, so the budget does not stand in its way.
    limit = None if execution.retry_rejected and not state.pending else execution.max_rejected
    budget = _budget(plan, lock, limit, state)
    missing = state.rejections.reasons[Reason.MISSING]
    if state.pending and execution.engine == "ray" and _build_on_nodes(plan, context, lock, state, budget):
        before, state = state, _tidied_state(plan, context)
        built, budget = state.built - before.built, _budget(plan, lock, limit, state)
        if state.pending:
            progress.note(f"{_THROUGH_HERE} for the {len(state.pending):,} shards that are left")
    if state.pending:
        built += _build_here(plan, context, lock, state, budget)
    if missing := state.rejections.reasons[Reason.MISSING] - missing:
        progress.tell(
            f"The media of {missing:,} row{'s' * (missing > 1)} is missing. Once it is there, or with the"
            " --media-root that it has moved to, --retry-rejected adds it."
        )
    return built


def _tidied_state(plan: Plan, context: Context) -> BuildState:
    state = read_state(plan, context.execution.own_part)
    for name in state.leftovers:
        plan.store.remove(name)
    return state


def _budget(plan: Plan, lock: DatasetLock, limit: float | None, state: BuildState) -> Budget:
    budget = Budget(limit, state.captions, state.rejections, state.any_built)
    if why := budget.passed():
        raise stop_early(plan, lock, why)
    return budget


def _build_on_nodes(
    plan: Plan, context: Context, lock: DatasetLock, state: BuildState, budget: Budget
) -> bool:
    """Have Ray's nodes write shards until the budget is passed. False when they cannot."""
    engine, settings = cast("RayEngine", context.engine), context.task_settings(plan.settings.recipe)
    job, progress = (
        BlockJob(plan.store, lock.claim, len(plan.plannings), settings, context.execution),
        context.progress,
    )
    slots = context.execution.workers or engine.slots(settings.gpu_share)
    if isinstance(blocks := choose_blocks(plan, state, job, slots), str):
        progress.note(f"{_THROUGH_HERE}, because {blocks}")
        return False
    progress.note("Ray's nodes write whole shards")
    with (
        progress.stage("Building", noun_for(plan.settings.recipe), state.planned, state.done) as stage,
        closing(build_blocks(engine, job, blocks, slots, progress)) as finished,
    ):
        for block in finished:
            lock.check()
            for rejection in block.rejections:
                state.rejections.add(rejection)
            stage.done, stage.rejected = stage.done + block.samples, state.rejections.count
            if budget.passed():
                break
    return True


def _build_here(plan: Plan, context: Context, lock: DatasetLock, state: BuildState, budget: Budget) -> int:
    """Workers send each sample back, and this process writes the shards."""
    recipe, last, progress = plan.settings.recipe, plan.plannings[-1], context.progress
    retried, built, kept_out, sweep = plan.retried_after(min(state.pending)), 0, 0, None
    with ExitStack() as stack:
        assembler = stack.enter_context(closing(Assembler(plan, state.pending, context.settings.decoder)))
        # Without an append, a manifest's fingerprint has shown that its files are as they were.
        recheck = last.number > 0 or context.execution.append
        runner = stack.enter_context(closing(context.runner(recipe, recheck)))
        run: Callable[[Iterable[MediaTask]], Outcomes] = runner.run
        if any(one.swept and state.pending.keys() & one.shards for one in plan.plannings):
            sweep = stack.enter_context(
                closing(context.sweep(runner, recipe, plan, last.number, last.source))
            )
            stack.callback(runner.close)  # its threads use the sweep's database
            sweep.read(plan.tasks(state.pending.keys()), progress)
            run = sweep.run
        stage = stack.enter_context(
            progress.stage("Building", noun_for(plan.settings.recipe), state.planned, state.done)
        )
        old = mended(plan, state, run, assembler, context.tokenizer, progress)
        for task, sample, result in chain(old, run(plan.tasks(state.pending.keys() - state.replaced.keys()))):
            lock.check()
            stage.done += 1
            if retried.get((sample.rows[0], sample.clip), -1) > sample.position // recipe.shard_size:
                assembler.add(sample, [])
            elif isinstance(result, BuiltSample):
                is_written = assembler.add(sample, result)
                built, kept_out, budget.built = built + is_written, kept_out + (not is_written), True
            else:
                assembler.add(sample, rejections := sample.rejections(task.subject, result))
                for rejection in rejections:
                    state.rejections.add(rejection)
                if why := budget.passed():
                    raise stop_early(plan, lock, why, list(assembler.unrecorded_rejections()))
            stage.rejected = state.rejections.count
        assembler.wait()
        if sweep:
            sweep.close(done=True)
    if kept_out:
        progress.tell(f"{kept_out:,} samples stay out, by the --split or --not-in that made this dataset.")
    if assembler.refusals:
        raise not_mended(plan.store, assembler.refusals)
    return built
