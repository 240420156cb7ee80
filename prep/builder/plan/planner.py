"""Making a planning: rows are filtered, grouped by media, cut, placed in shards and stored."""

import hashlib
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from prep.builder.execution import Execution
from prep.builder.plan import cuts
from prep.builder.plan.grouping import Grouping, place
from prep.builder.plan.identity import DatasetSettings, RowOrigin
from prep.builder.plan.rows import NewRows, retried_rows
from prep.builder.plan.stored import VERSION, Block, Plan, Planning, pack, planning_file
from prep.builder.plan.survey import Survey
from prep.builder.plan.tasks import MediaTask, stored_task
from prep.builder.receipts import numbered_files, standing_rejections
from prep.builder.sweep import Sweep, is_swept
from prep.dataset.info import SHARD_FOLDERS
from prep.errors import DatasetError, PrepError, Reason
from prep.manifest.manifest import Manifest
from prep.manifest.rows import Record, Rejection
from prep.progress import Progress
from prep.recipe import Recipe

# Up to here, a first build without media goes on: it takes no time, and gives every row its rejection.
_FEW_ROWS = 1000


def group_rows(
    rows: Iterable[Record | Rejection], recipe: Recipe, survey: Survey, reject: Callable[[Rejection], None]
) -> Grouping:
    grouping = Grouping()
    for row in rows:
        if isinstance(row, Rejection):
            survey.see_rejection(row)
            reject(row)
            continue
        survey.see(row)
        if rejection := _filter_caption(row, recipe):
            reject(rejection)
        else:
            grouping.add(row, 0 if recipe.cut == "none" else row.clip)
    return grouping


@dataclass
class Planner:
    plan: Plan
    manifest: Manifest
    source: RowOrigin
    settings: DatasetSettings
    execution: Execution
    runner: Callable[[Recipe, int, RowOrigin], Sweep]  # for a planning, by its number and its rows
    progress: Progress

    def add_rows(self) -> None:
        rows = NewRows(self.plan, self.manifest)
        self._add_planning(rows, rows)
        if warning := self.manifest.warning:
            self.progress.tell(warning)
        if rows.known:
            self.progress.tell(f"{rows.known:,} rows of {self.source.name} are in the dataset already.")

    def add_retry(self) -> None:
        self._add_planning(
            retried_rows(self.plan, self.manifest, self.source, lambda: standing_rejections(self.plan)), None
        )

    def _add_planning(self, rows: Iterable[Record | Rejection], new: NewRows | None) -> None:
        plan, number = self.plan, len(self.plan.plannings)
        _require_free_names(plan)
        settings = plan.settings if plan.plannings else self.settings
        recipe, survey = settings.recipe, Survey(self.manifest, self.execution.download)
        with self._rejecting(number) as reject, ExitStack() as stack:
            with self.progress.stage("Reading", "rows") as stage:
                grouping = group_rows(stage.counting(rows), recipe, survey, reject)
            stack.enter_context(closing(grouping))
            if new and (message := survey.nothing_found()) and (number or survey.rows > _FEW_ROWS):
                raise PrepError(message)
            if recipe.frames is None:
                recipe = recipe.replace(frames=survey.default_frames)
                settings = settings.model_copy(update={"recipe": recipe, "frames_chosen": True})
            tasks = grouping.tasks(recipe.shuffle)
            swept = any(is_swept(kind, recipe) for kind in survey.member_types)
            if recipe.cut == "none":
                tasks = stack.enter_context(self.progress.stage("Planning", "files")).counting(tasks)
            else:
                runner = stack.enter_context(closing(self.runner(recipe, number, self.source)))
                if swept:  # one part plans for all, and must not build for all
                    alone = self.execution.own_part.of == 1
                    runner.read(grouping.tasks(recipe.shuffle), self.progress, build_clips=alone)
                stage = stack.enter_context(self.progress.stage("Cutting", "spans"))
                tasks = cuts.cut_tasks(
                    tasks, recipe, runner, plan.store, stage, planning=number, reject=reject
                )
            blocks, samples, captions = self._store_tasks(tasks, recipe, number)
        identities = new.identities.tobytes() if new else b""
        plan.store.write(planning_file(number, "rows"), identities)
        plan.add(
            Planning(
                version=VERSION,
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
                swept=swept,
                parquet_sizes=frozenset(survey.parquet_sizes),
            )
        )

    def _store_tasks(
        self, tasks: Iterable[MediaTask], recipe: Recipe, number: int
    ) -> tuple[list[Block], int, int]:
        blocks = []
        offset = samples = captions = 0
        with self.plan.store.create(planning_file(number, "tasks")) as file:
            for block, count in place(tasks, recipe, self.plan.shard_count):
                size = file.write(pack([stored_task(task) for task in block]))
                blocks.append(Block(offset, size, -(-count // recipe.shard_size)))
                offset, samples = offset + size, samples + count
                captions += sum(len(sample.rows) for task in block for sample in task.items)
        return blocks, samples, captions

    @contextmanager
    def _rejecting(self, number: int) -> Iterator[Callable[[Rejection], None]]:
        deflater = zlib.compressobj(1)
        with self.plan.store.create(planning_file(number, "failures")) as file:

            def reject(rejection: Rejection) -> None:
                file.write(deflater.compress(json.dumps(rejection.stored()).encode() + b"\n"))

            yield reject
            file.write(deflater.flush())


def _require_free_names(plan: Plan) -> None:
    """A shard is planned before it is written, so a file under a later shard's name is somebody else's."""
    for folder, form in SHARD_FOLDERS.items():
        for name, number in numbered_files(plan.store, folder, form).items():
            if number >= plan.shard_count:
                url = plan.store.url(f"{folder}/{name}")
                raise DatasetError(
                    f"{url} is not in the plan, and a new shard may need its name: move it away"
                )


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
