"""Making a run: rows are filtered, grouped by media, cut, placed in shards and stored."""

import hashlib
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from prep.build import cuts
from prep.build.engine import Runner
from prep.build.grouping import Grouping
from prep.build.identity import Settings, Source
from prep.build.placement import place
from prep.build.plan import Block, Plan, Run, pack, run_file
from prep.build.receipts import standing_failures
from prep.build.rows import NewRows, Row, retried_rows
from prep.build.survey import Survey
from prep.build.work import Failure, Task
from prep.errors import PrepError, Reason
from prep.manifest.manifest import Manifest
from prep.progress import Progress
from prep.recipe import Recipe
from prep.values import Record, Rejection

# Up to here, a first build without media goes on: it takes no time, and gives every row its rejection.
_FEW_ROWS = 1000


def group_rows(
    rows: Iterable[Row], recipe: Recipe, survey: Survey, reject: Callable[[Failure], None], run: int = 0
) -> Grouping:
    grouping = Grouping()
    for row in rows:
        if isinstance(row, Failure):
            survey.see_failure(row)
            reject(row)
            continue
        record, clip = row
        survey.see(record)
        if rejection := _filter_caption(record, recipe):
            reject(Failure.of_row(rejection, run))
        else:
            grouping.add(record, 0 if recipe.cut == "none" else clip)
    return grouping


@dataclass
class Planner:
    plan: Plan
    manifest: Manifest
    source: Source
    settings: Settings
    download: bool
    runner: Callable[[Recipe], Runner]
    progress: Progress

    def add_rows(self) -> None:
        rows = NewRows(self.plan, self.manifest, self.source)
        self._make_run(rows, rows)
        if rows.known:
            self.progress.note(f"{rows.known:,} rows of {self.source.name} are in the dataset already")

    def add_retry(self) -> None:
        self._make_run(
            retried_rows(self.plan, self.manifest, self.source, lambda: standing_failures(self.plan)), None
        )

    def _make_run(self, rows: Iterable[Row], new: NewRows | None) -> None:
        plan, number = self.plan, len(self.plan.runs)
        settings = plan.runs[0].settings if plan.runs else self.settings
        recipe, survey = settings.recipe, Survey(self.manifest, self.download)
        with self._rejecting(number) as reject, ExitStack() as stack:
            with self.progress.stage("Reading", "rows") as stage:
                grouping = group_rows(stage.counting(rows), recipe, survey, reject, number)
            stack.enter_context(closing(grouping))
            if new and (message := survey.nothing_found()) and (number or survey.rows > _FEW_ROWS):
                raise PrepError(message)
            if recipe.frames is None:
                recipe = recipe.replace(frames=survey.default_frames)
                settings = settings.model_copy(update={"recipe": recipe, "frames_chosen": True})
            tasks = grouping.tasks(recipe.shuffle)
            if recipe.cut == "none":
                tasks = stack.enter_context(self.progress.stage("Planning", "files")).counting(tasks)
            else:
                runner = stack.enter_context(closing(self.runner(recipe)))
                stage = stack.enter_context(self.progress.stage("Cutting", "spans"))
                tasks = cuts.cut_tasks(tasks, recipe, runner, plan.store, stage, run=number, reject=reject)
            blocks, samples, captions = self._store_tasks(tasks, recipe, number)
        identities = new.identities.tobytes() if new else b""
        plan.store.write(run_file(number, "rows"), identities)
        plan.add(
            Run(
                number=number,
                retry=new is None,
                settings=settings,
                source=self.source,
                first_row=plan.rows,
                rows=len(new.identities) if new else 0,
                unselected=new.unselected if new else 0,
                first_shard=plan.shard_count,
                samples=samples,
                captions=captions,
                blocks=blocks,
                rows_sha256=hashlib.sha256(identities).hexdigest(),
            )
        )

    def _store_tasks(
        self, tasks: Iterable[Task], recipe: Recipe, number: int
    ) -> tuple[list[Block], int, int]:
        blocks = []
        offset = samples = captions = 0
        with self.plan.store.create(run_file(number, "tasks")) as file:
            for block, count in place(tasks, recipe, self.plan.shard_count):
                size = file.write(pack([task.stored() for task in block]))
                blocks.append(Block(offset, size, -(-count // recipe.shard_size)))
                offset, samples = offset + size, samples + count
                captions += sum(len(sample.rows) for task in block for sample in task.samples)
        return blocks, samples, captions

    @contextmanager
    def _rejecting(self, number: int) -> Iterator[Callable[[Failure], None]]:
        deflater = zlib.compressobj(1)
        with self.plan.store.create(run_file(number, "failures")) as file:

            def reject(failure: Failure) -> None:
                file.write(deflater.compress(json.dumps(failure).encode() + b"\n"))

            yield reject
            file.write(deflater.flush())


def _filter_caption(record: Record, recipe: Recipe) -> Rejection | None:
    length = len(record.caption)
    if recipe.min_caption and length < recipe.min_caption:
        limit = f"below min_caption ({recipe.min_caption})"
    elif recipe.max_caption and length > recipe.max_caption:
        limit = f"above max_caption ({recipe.max_caption})"
    else:
        return None
    message = f"{record.source}: the caption has {length} characters, {limit}"
    return Rejection(record.row, record.source, record.start, record.end, Reason.FILTER_CAPTION, message)
