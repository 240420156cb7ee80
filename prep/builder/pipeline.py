"""One command's work on a folder: plan what is new, build what is missing, publish."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, cast

from prep.builder import held, receipts
from prep.builder.assemble import Assembler
from prep.builder.blocks import BlockJob, build_blocks, choose_blocks
from prep.builder.budget import Budget, RejectionTally
from prep.builder.execution import Execution
from prep.builder.feeding import Feeder
from prep.builder.plan import cuts
from prep.builder.plan.identity import DatasetSettings, RowOrigin
from prep.builder.plan.inherited import CopiedPart, adopt
from prep.builder.plan.planner import Planner
from prep.builder.plan.stored import FOLDER as PLAN_FOLDER
from prep.builder.plan.stored import Plan, planning_file
from prep.builder.plan.survey import advice
from prep.builder.plan.tasks import BuiltSample, MediaTask, PlannedSample
from prep.builder.receipts import BuildState, read_state, standing_rejections
from prep.builder.repair import OldShard
from prep.builder.runner import Runner, TaskSettings
from prep.builder.sweep import Sweep
from prep.dataset.commit import commit, list_rejections, published_info
from prep.dataset.info import INFO_FILE, REJECTED_FILE, Counts, DatasetInfo, shard_files
from prep.dataset.lock import locked
from prep.engines.engine import Engine
from prep.errors import DatasetError, MediaError, PrepError, Reason, UsageError
from prep.manifest.manifest import Manifest
from prep.manifest.rows import Rejection
from prep.media.store import Store
from prep.progress import Progress
from prep.recipe import Recipe
from prep.text.pretrained import pretrained_files
from prep.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from prep.engines.ray import RayEngine

_REPAIRED_AT_ONCE = 32  # each holds files open until its last sample has come
_SORTED_AT_ONCE = 200_000
_THROUGH_HERE = "Every sample passes through this machine"
# A published shard keeps its checksum, which annotations and resumed loaders go by.
_LEFT_OUT = MediaError(Reason.MISSING, "it could not be read when its shard was first written")


@dataclass
class Pipeline:
    manifest: Manifest
    settings: DatasetSettings
    tokenizer: Tokenizer
    execution: Execution
    engine: Engine
    progress: Progress
    built: int = 0  # samples that this command wrote

    def run(self, store: Store) -> DatasetInfo | None:
        """None when other parts have still to finish."""
        source, execution = RowOrigin.of(self.manifest), self.execution
        adopt(store, execution.append, self.progress)
        with locked(store, "build", self.progress, execution.own_part) as self._lock:
            with self._lock.alone():
                plan = Plan(store)
                CopiedPart(plan).require_sound()
                _require_whole(plan)
                planner = Planner(
                    plan,
                    self.manifest,
                    source,
                    self.settings,
                    execution,
                    self._runner,
                    self.progress,
                )
                if self._has_new_rows(plan, source):
                    planner.add_rows()
            last = plan.plannings[-1]
            resumed_retry = last.retry and not set(last.shards) <= set(receipts.numbers_with_receipts(plan))
            self._build(plan)
            if execution.retry_rejected and not resumed_retry:
                if read_state(plan, execution.own_part).rejections.any_can_pass:
                    planner.add_retry()
                    self._build(plan)
                else:
                    self.progress.note("No row was rejected for a reason that can pass")
            with self._lock.alone():
                return self._publish(Plan(store))

    def _has_new_rows(self, plan: Plan, source: RowOrigin) -> bool:
        if not plan.plannings:
            return True
        began = f"{plan.store.root} was begun with other"
        if changes := plan.settings.changes(self.settings):
            raise UsageError(f"{began} settings: {'; '.join(changes)}. Restore them, or use a new folder")
        any_root = self.execution.retry_rejected and not self.execution.append
        origins = [planning.source for planning in plan.plannings[::-1]]
        nearest = min(origins, key=lambda origin: len(origin.changes(source, any_root=any_root)))
        changes = nearest.changes(source, any_root=any_root)
        if changes and not self.execution.append:
            raise UsageError(f"{began} rows: {'; '.join(changes)}. {nearest.remedy(source)}")
        return bool(changes)

    def _task_settings(self, recipe: Recipe) -> TaskSettings:
        return TaskSettings(recipe, self.tokenizer, self.settings.decoder, self.settings.device)

    def _runner(self, recipe: Recipe, planning: int, source: RowOrigin) -> Sweep:
        execution, store, scratch = self.execution, self._lock.store, str(self._lock.scratch)
        runner = Runner(self.engine, self._task_settings(recipe), execution, scratch, keep=True)
        # Held samples outlast a killed build, except those of a remote dataset, which wait here.
        name = "held-{}-of-{}.sqlite".format(*execution.own_part)
        path = f"{scratch}/{name}" if store.remote else store.url(f"{PLAN_FOLDER}/{name}")
        chosen = self.settings.model_copy(update={"recipe": recipe})
        salt = f"{planning} {chosen.model_dump_json()} {source.model_dump_json()}"
        # With one planning, the manifest's fingerprint has shown that its files are as they were.
        feeder = Feeder(runner, self.manifest.given, execution.max_download, recheck=planning > 0)
        return Sweep(feeder, recipe, path, salt)

    def _build(self, plan: Plan) -> None:
        """Build this part's missing shards."""
        state = self._tidied_state(plan)
        # A retry is there to lower the count, so the budget does not stand in its way.
        limit = None if self.execution.retry_rejected and not state.pending else self.execution.max_rejected
        budget = Budget(limit, state.captions, state.rejections, state.any_built)
        if why := budget.passed():
            raise self._stop_early(plan, why)
        if not state.pending:
            return

        missing = state.rejections.reasons[Reason.MISSING]
        if self.execution.engine == "ray" and self._build_on_nodes(plan, state, budget):
            before, state = state, self._tidied_state(plan)
            self.built += state.built - before.built
            budget = Budget(limit, state.captions, state.rejections, state.any_built)
            if why := budget.passed():
                raise self._stop_early(plan, why)
            if state.pending:
                self.progress.note(f"{_THROUGH_HERE} for the {len(state.pending):,} shards that are left")
        if state.pending:
            self._build_here(plan, state, budget)
        if missing := state.rejections.reasons[Reason.MISSING] - missing:
            self.progress.tell(
                f"The media of {missing:,} row{'s' * (missing > 1)} is missing. Once it is there, or with the"
                " --media-root that it has moved to, --retry-rejected adds it."
            )

    def _tidied_state(self, plan: Plan) -> BuildState:
        state = read_state(plan, self.execution.own_part)
        for name in state.leftovers:
            plan.store.remove(name)
        return state

    def _build_on_nodes(self, plan: Plan, state: BuildState, budget: Budget) -> bool:
        """Have Ray's nodes write shards until the budget is passed. False when they cannot."""
        engine, settings = cast("RayEngine", self.engine), self._task_settings(plan.settings.recipe)
        job = BlockJob(plan.store, self._lock.claim, len(plan.plannings), settings, self.execution)
        slots = self.execution.workers or engine.slots(settings.gpu_share)
        if isinstance(blocks := choose_blocks(plan, state, job, slots), str):
            self.progress.note(f"{_THROUGH_HERE}, because {blocks}")
            return False
        self.progress.note("Ray's nodes write whole shards")
        with (
            self.progress.stage("Building", "clips", state.planned, state.done) as stage,
            closing(build_blocks(engine, job, blocks, slots, self.progress)) as finished,
        ):
            for block in finished:
                self._lock.check()
                for rejection in block.rejections:
                    state.rejections.add(rejection)
                stage.done, stage.rejected = stage.done + block.samples, state.rejections.count
                if budget.passed():
                    break
        return True

    def _build_here(self, plan: Plan, state: BuildState, budget: Budget) -> None:
        """Workers send each sample back, and this process writes the shards."""
        recipe, retried = plan.settings.recipe, plan.retried_after(min(state.pending))
        with (
            closing(Assembler(plan, state.pending, self.settings.decoder)) as assembler,
            closing(self._runner(recipe, plan.plannings[-1].number, plan.plannings[-1].source)) as runner,
            ExitStack() as stack,
        ):
            if any(one.swept and state.pending.keys() & one.shards for one in plan.plannings):
                runner.read(plan.tasks(state.pending.keys()), self.progress)
            stage = stack.enter_context(self.progress.stage("Building", "clips", state.planned, state.done))
            for task, sample, result in self._results(plan, state, runner, assembler):
                self._lock.check()
                stage.done += 1
                if retried.get((sample.rows[0], sample.clip), -1) > sample.position // recipe.shard_size:
                    assembler.add(sample.position, [])
                elif isinstance(result, BuiltSample):
                    assembler.add(sample.position, result)
                    self.built, budget.built = self.built + 1, True
                else:
                    assembler.add(sample.position, rejections := sample.rejections(task.subject, result))
                    for rejection in rejections:
                        state.rejections.add(rejection)
                    if why := budget.passed():
                        raise self._stop_early(plan, why, list(assembler.unrecorded_rejections()))
                stage.rejected = state.rejections.count
            assembler.wait()
            runner.close(done=True)
        if assembler.refusals:
            raise _not_mended(plan.store, assembler.refusals)

    def _results(
        self, plan: Plan, state: BuildState, runner: Sweep, assembler: Assembler
    ) -> Iterator[tuple[MediaTask, PlannedSample, Any]]:
        """The result for each pending sample. What is sound in an old shard is taken from there."""
        damaged, size, kept = iter(state.replaced), plan.settings.recipe.shard_size, 0
        while group := list(islice(damaged, _REPAIRED_AT_ONCE)):
            old = {n: OldShard(plan.store, n, state.replaced[n], state.pending[n]) for n in group}
            assembler.replacing.update(old)
            rest = []
            for task in plan.tasks(old):
                left = []
                for sample in task.items:
                    if found := old[sample.position // size].sound(sample.key):
                        kept, counts = kept + 1, self.tokenizer.encode(sample.captions).counts()
                        yield (
                            task,
                            sample,
                            BuiltSample(found[0].packed, found[1], counts | {"cpu_fallbacks": 0}),
                        )
                    else:
                        left.append(sample)
                rest += [task._replace(items=left)] * bool(left)
            for task, sample, result in runner.run(rest):
                is_new = isinstance(result, BuiltSample) and old[sample.position // size].left_out(sample.key)
                yield task, sample, _LEFT_OUT if is_new else result
        if kept:
            self.progress.tell(f"{kept:,} sound samples were taken over from the shards that were there.")
        yield from runner.run(plan.tasks(state.pending.keys() - state.replaced.keys()))

    def _publish(self, plan: Plan) -> DatasetInfo | None:
        if not plan.plannings:  # Another part found that nothing was built, and removed the plan.
            raise PrepError(f"no sample was written: see {plan.store.url(REJECTED_FILE)}")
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
        plan.store.remove_matching(PLAN_FOLDER, held.FILES)
        plan.store.remove_matching(cuts.FOLDER, cuts.FILES)
        if not shards:
            raise self._give_up(plan)
        info = DatasetInfo(
            recipe=plan.settings.recipe,
            decoder=plan.settings.decoder,
            device=plan.settings.device.partition(":")[0],
            versions={library: ", ".join(seen) for library, seen in versions.items()},
            counts=Counts.model_validate(counts),
            shards=shards,
        )
        files, rejections = (
            pretrained_files(info.recipe, self.tokenizer),
            _in_order(standing_rejections(plan)),
        )
        return commit(self._lock, copied.before(info), files, chain(copied.rejections(), rejections))

    def _stop_early(self, plan: Plan, why: str, unrecorded: Iterable[Rejection] = ()) -> PrepError:
        """Lists the rejections so far, unless that would change a published dataset."""
        if plan.store.exists(INFO_FILE):
            return PrepError(why)
        list_rejections(self._lock, _in_order(chain(standing_rejections(plan), unrecorded)))
        return PrepError(f"{why} See {plan.store.url(REJECTED_FILE)}")

    def _give_up(self, plan: Plan) -> PrepError:
        """With no sample there is nothing to keep, so the plan goes and a corrected command starts afresh."""
        tally, source = RejectionTally(), plan.plannings[-1].source
        for rejection in standing_rejections(plan):
            tally.add(rejection)
        error = PrepError(f"no sample was written: {source.name} has no rows")
        if tally.count:
            remedy = advice(tally.commonest, source.media_root)
            if plan.store.exists(INFO_FILE):
                remedy += " Once that is mended, pass --retry-rejected."
            error = self._stop_early(plan, f"no sample was written: {tally.describe()}{remedy}")
        if not plan.store.exists(INFO_FILE):
            plan.store.remove_matching(receipts.FOLDER, receipts.FILES)
            plan.erase()
        return error


def _require_whole(plan: Plan) -> None:
    """A plan without its last planning looks sound. It would publish less, or give old shards new rows."""
    info = published_info(plan.store) if plan.plannings else None
    numbers = receipts.written_numbers(plan.store) | {int(one.stem) for one in (info.shards if info else ())}
    if (info and info.counts.rows > plan.rows) or max(numbers, default=-1) >= plan.shard_count:
        lost = plan.store.url(planning_file(len(plan.plannings), "json"))
        raise DatasetError(f"{lost} is missing: restore it, or build into a new folder")


def _not_mended(store: Store, refusals: dict[int, str]) -> PrepError:
    number = min(refusals)
    others = f" So are {len(refusals) - 1:,} more shards." * (len(refusals) > 1)
    return PrepError(
        f"{store.url(shard_files(number)[0])} is left as it was, because {refusals[number]}.{others}"
        " Bring the media back, and run the same command. Or give the shard up: remove its tar, index and"
        " table, build again, and add its rows with --retry-rejected when their media is found"
    )


def _in_order(rejections: Iterator[Rejection]) -> Iterator[Rejection]:
    while chunk := sorted(islice(rejections, _SORTED_AT_ONCE), key=lambda rejection: rejection.row):
        yield from chunk
