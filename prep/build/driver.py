"""One command's work on a folder: plan what is new, build what is missing, publish."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache

from prep import __version__
from prep.build.assemble import Assembler
from prep.build.budget import Budget
from prep.build.claims import Claims
from prep.build.engine import Engine, Runner
from prep.build.execution import Execution
from prep.build.finish import publish, stop_early
from prep.build.identity import Settings, Source
from prep.build.plan import Plan, adopt_folder
from prep.build.planner import Planner
from prep.build.state import read_state
from prep.build.work import PASSING, Built, Failure, Job, Task
from prep.dataset.info import DatasetInfo
from prep.dataset.store import Store
from prep.errors import MediaError, UsageError
from prep.manifest.manifest import Manifest
from prep.progress import Progress
from prep.recipe import Recipe
from prep.text.tokenizer import Tokenizer
from prep.video.decode import decoder_versions


@dataclass
class Driver:
    store: Store
    manifest: Manifest
    settings: Settings
    tokenizer: Tokenizer
    execution: Execution
    engine: Engine
    progress: Progress
    built: int = 0  # samples that this command wrote

    def run(self) -> DatasetInfo | None:
        """None when other parts have still to finish."""
        source = Source.of(self.manifest)
        adopt_folder(self.store)
        with (
            closing(Claims(self.store, self.progress.note)) as claims,
            claims.building(self.execution.own_part),
        ):
            self._claims = claims
            with claims.alone():
                plan = Plan(self.store)
                planner = Planner(
                    plan,
                    self.manifest,
                    source,
                    self.settings,
                    self.execution.download,
                    self._runner,
                    self.progress,
                )
                if self._has_new_rows(plan, source):
                    planner.add_rows()
            resumed_retry = self._build(plan) and plan.runs[-1].retry
            if self.execution.retry_rejected and not resumed_retry:
                if PASSING & read_state(plan, self.execution.own_part).rejections.reasons.keys():
                    planner.add_retry()
                    self._build(plan)
                else:
                    self.progress.note("No row was rejected for a reason that can pass")
            with claims.alone():
                return publish(Plan(self.store), self.tokenizer)

    def _has_new_rows(self, plan: Plan, source: Source) -> bool:
        if not plan.runs:
            return True
        began = f"{self.store.root} was begun with other"
        if changes := plan.runs[0].settings.changes(self.settings):
            raise UsageError(f"{began} settings: {'; '.join(changes)}. Restore them, or use a new folder")
        any_root = self.execution.retry_rejected and not self.execution.append
        changes = min((run.source.changes(source, any_root=any_root) for run in plan.runs[::-1]), key=len)
        if changes and not self.execution.append:
            raise UsageError(f"{began} rows: {'; '.join(changes)}. --append adds new rows to it")
        return bool(changes)

    def _runner(self, recipe: Recipe) -> Runner:
        execution, settings = self.execution, self.settings
        limits = execution.download, execution.timeout, execution.max_memory
        job = Job(recipe, self.tokenizer, settings.decoder, settings.device, *limits)
        return Runner(self.engine, job, execution, str(self._claims.scratch))

    def _build(self, plan: Plan) -> bool:
        """Build this part's missing shards, and say whether there were any."""
        recipe, state = plan.runs[0].settings.recipe, read_state(plan, self.execution.own_part)
        # A retry is there to lower the count, so the budget does not stand in its way.
        limit = None if self.execution.retry_rejected and not state.pending else self.execution.max_rejected
        budget = Budget(limit, state.captions, state.rejections, state.any_built)
        if why := budget.passed():
            raise stop_early(plan, why)
        if not state.pending:
            return False
        retried, newest = _retried_later(plan, min(state.pending)), len(plan.runs) - 1
        versions = cache(lambda: {"prep": __version__} | decoder_versions(self.settings.decoder))
        total = state.done + sum(state.pending.values())
        with (
            closing(Assembler(self.store, state.pending, recipe.shard_size, versions)) as assembler,
            closing(self._runner(recipe)) as runner,
            self.progress.stage("Building", "clips", total, state.done) as stage,
        ):
            for task, sample, result in runner.run(_tasks(plan, state.pending)):
                self._claims.check()
                stage.done += 1
                if retried.get((sample.rows[0], sample.clip), -1) > sample.position // recipe.shard_size:
                    assembler.add(sample.position, None)
                elif isinstance(result, Built):
                    assembler.add(sample.position, result)
                    self.built, budget.built = self.built + 1, True
                else:
                    assert isinstance(result, MediaError)
                    failure = Failure.of_task(task, sample, result, newest)
                    assembler.add(sample.position, failure)
                    state.rejections.add(failure)
                    if why := budget.passed():
                        raise stop_early(plan, why, list(assembler.unrecorded_failures()))
                stage.rejected = state.rejections.count
            assembler.wait()
        return True


def _tasks(plan: Plan, shards: dict[int, int]) -> Iterator[Task]:
    for run in plan.runs:
        yield from plan.tasks(run, shards)


def _retried_later(plan: Plan, shard: int) -> dict[tuple[int, int | None], int]:
    """By row and clip, the first shard of the last retry after `shard` that took it over.

    A damaged shard that is built again leaves those samples out, or they would be in the dataset twice.
    """
    retried = {}
    for run in plan.runs:
        if run.retry and run.first_shard > shard:
            samples = [sample for task in plan.tasks(run, run.shards) for sample in task.samples]
            for sample in samples + [failure.sample for failure in plan.failures(run)]:
                retried.update({(row, sample.clip): run.first_shard for row in sample.rows})
    return retried
