"""Making a planning: rows are filtered, grouped by media, cut, placed in shards and stored."""

import gc
import hashlib
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import chain, compress
from typing import IO, Any

import numpy as np

from prep.builder.context import Context
from prep.builder.plan import cuts
from prep.builder.plan.digests import Digests, Row, named
from prep.builder.plan.grouping import Grouping, Ordered, place
from prep.builder.plan.identity import DatasetSettings, RowOrigin
from prep.builder.plan.known import KnownRows, retried_rows
from prep.builder.plan.stored import Block, Plan, Planning, packed_block, planning_file
from prep.builder.plan.survey import Survey
from prep.builder.plan.tasks import MediaTask
from prep.builder.plan.upgrade import SEEN
from prep.builder.receipts import numbered_files
from prep.builder.runner import Outcomes
from prep.builder.sweep import is_swept
from prep.dataset.info import SHARD_FOLDERS
from prep.errors import DatasetError, PrepError, Reason, UsageError
from prep.manifest.rows import PASSING, Record, Rejection, Unselected, batches
from prep.progress import Stage
from prep.recipe import Recipe

# Up to here, a first build without media goes on: it takes no time, and gives every row its rejection.
_FEW_ROWS = 1000
_Named = tuple[list[Any], list[int]]  # a batch of rows, with their names


def group_rows(
    rows: Iterable[Row], recipe: Recipe, survey: Survey, reject: Callable[[Rejection], None]
) -> Grouping:
    grouping = Grouping(cutting=recipe.cut != "none")
    for batch in batches(rows):
        survey.see(batch)
        checked = (
            [_filtered(recipe, row) for row in batch] if recipe.min_caption or recipe.max_caption else batch
        )
        for rejection in [row for row in checked if type(row) is Rejection]:
            reject(rejection)
        grouping.add([row for row in checked if type(row) is Record])
    return grouping


class Planner:
    """Adds one planning."""

    def __init__(self, plan: Plan, context: Context, source: RowOrigin) -> None:
        self._plan, self._context, self._source = plan, context, source
        self._settings = plan.settings if plan.plannings else context.settings
        self._number, self._rows, self._unselected = len(plan.plannings), 0, 0
        self._digests = Digests()

    def add_rows(self, is_new_source: bool) -> None:
        """Plan the manifest's rows that the dataset does not have."""
        plan, context, recipe, known = self._plan, self._context, self._settings.recipe, None
        if plan.rows:
            checked, ask = partial(_filtered, recipe), partial(context.ask, recipe)
            known = KnownRows(plan, context.manifest, self._source, checked, ask)
        if not known or known.new or known.notes or is_new_source:
            self._add(self._new_rows(known, is_new_source), known.notes if known else [], retried=[])
        if warning := context.manifest.warning:
            context.progress.tell(warning)
        if known and (count := sum(known.flags)):
            rejected = f" --retry-rejected tries again the {known.waiting:,} of them that are not built."
            context.progress.tell(
                f"{count:,} rows of {self._source.name} are in the dataset already."
                + rejected * bool(known.waiting and not context.execution.retry_rejected)
            )

    def add_retry(self) -> None:
        rows = retried_rows(self._plan, self._context.manifest, self._source)
        parts = (([row for row, _ in part], [name for _, name in part]) for part in batches(rows))
        self._add(parts, [], retried=sorted(PASSING))

    def _new_rows(self, known: KnownRows | None, is_new_source: bool) -> Iterator[_Named]:
        """Each under the number that it gets in the dataset, with its name."""
        if known and not known.new and not is_new_source:
            return
        for rows, names in named(self._context.manifest):
            if known:
                rows, names = _only([not known.flags[row.row] for row in rows], rows, names)
                rows = [row._replace(row=n) for n, row in enumerate(rows, self._plan.rows + self._rows)]
            selected = [type(row) is not Unselected for row in rows]
            self._rows += len(rows)
            self._unselected += selected.count(False)
            yield _only(selected, rows, names)

    def _add(self, rows: Iterable[_Named], notes: list[tuple[int, ...]], retried: list[Reason]) -> None:
        plan, context, number = self._plan, self._context, self._number
        _require_free_names(plan)
        survey, digest = Survey(context.manifest, context.execution.download), hashlib.sha256()
        with (
            _collecting_seldom(),
            self._rejecting() as reject,
            plan.store.create(planning_file(number, "rows")) as seen,
            ExitStack() as stack,
        ):
            with context.progress.stage("Reading", "rows") as stage:
                noted = chain.from_iterable(self._noting(rows, notes, seen, digest.update, stage))
                grouping = stack.enter_context(
                    closing(group_rows(noted, self._settings.recipe, survey, reject))
                )
            if not retried and (message := survey.nothing_found()) and (number or survey.rows > _FEW_ROWS):
                raise PrepError(message)
            settings = self._with_frames(survey, bool(retried))
            recipe = settings.recipe
            stills_only = (
                recipe.frames == 1 and context.settings.recipe.frames is None and not recipe.stores_clips
            )
            swept = any(is_swept(kind, recipe) for kind in survey.member_types)
            if recipe.cut == "none":
                stage = stack.enter_context(context.progress.stage("Planning", "files"))
                parts = _counted(grouping.ordered(recipe.shuffle), stage)
            else:
                grouped = partial(grouping.tasks, recipe.shuffle, stills_only)
                parts = map(Ordered.of, self._cut(grouped, recipe, swept, reject, stack))
            blocks, samples, captions = self._store(parts, recipe, stills_only)
        plan.add(
            Planning(
                number=number,
                retried=retried,
                settings=settings,
                source=self._source,
                first_row=plan.rows,
                rows=self._rows,
                unselected=self._unselected,
                first_shard=plan.shard_count,
                samples=samples,
                captions=captions,
                blocks=blocks,
                rows_sha256=digest.hexdigest(),
                swept=swept,
                command=context.command if self._rows > self._unselected else "",
            )
        )

    def _noting(
        self,
        rows: Iterable[_Named],
        notes: list[tuple[int, ...]],
        file: IO[bytes],
        see: Callable[[bytes], None],
        stage: Stage,
    ) -> Iterator[list[Row]]:
        """The rows, once the planning's `.rows` has what an append will know them by."""
        file.write(data := np.array(notes, SEEN).tobytes())
        see(data)
        for batch, names in rows:
            whole = batch, names
            if self._settings.recipe.cut != "none":  # a clip's span is not its row's
                whole = _only([getattr(row, "clip", None) is None for row in batch], *whole)
            file.write(data := self._digests.seen(*whole))
            see(data)
            stage.done += len(batch)
            yield batch

    def _with_frames(self, survey: Survey, is_retry: bool) -> DatasetSettings:
        """The dataset's settings. The first planning settles `frames`, and later ones must fit that."""
        settings, context = self._settings, self._context
        if settings.recipe.frames is None:
            frames = context.video_frames if survey.moves(context, settings.recipe) else 1
            return settings.model_copy(
                update={"recipe": settings.recipe.replace(frames=frames), "frames_chosen": True}
            )
        has_one_unasked = settings.recipe.frames == 1 and context.settings.recipe.frames is None
        if (
            has_one_unasked
            and not (is_retry or settings.recipe.stores_clips)
            and survey.moves(context, settings.recipe)
        ):
            raise UsageError(
                f"{self._plan.store.root} holds stills, with one frame a sample, and {survey.moving} moves."
                " Build these rows into a new folder, and give the loader both. Or pass --frames 1 to keep"
                " one frame of each"
            )
        return settings

    def _cut(
        self,
        grouped: Callable[[], Iterator[MediaTask]],
        recipe: Recipe,
        swept: bool,
        reject: Callable[[Rejection], None],
        stack: ExitStack,
    ) -> Iterator[MediaTask]:
        plan, context, number = self._plan, self._context, self._number
        runner = stack.enter_context(closing(context.runner(recipe)))
        run: Callable[[Iterator[MediaTask]], Outcomes] = runner.run
        if swept:
            sweep = stack.enter_context(closing(context.sweep(runner, recipe, plan, number, self._source)))
            # One part plans for all, and must not build for all.
            sweep.read(grouped(), context.progress, build_clips=context.execution.own_part.of == 1)
            run = sweep.run
        stage = stack.enter_context(context.progress.stage("Cutting", "spans"))
        return cuts.cut_tasks(
            grouped(), recipe, run, runner.size, plan.store, stage, planning=number, reject=reject
        )

    def _store(
        self, parts: Iterable[Ordered], recipe: Recipe, stills_only: bool
    ) -> tuple[list[Block], int, int]:
        blocks, plan = [], self._plan
        offset = samples = captions = 0
        with plan.store.create(planning_file(self._number, "tasks")) as file:
            for lines, positions in place(parts, recipe, plan.shard_count):
                size = file.write(packed_block(lines, positions.tolist(), stills_only))
                count = int(positions.max() - positions.min()) + 1
                blocks.append(Block(offset, size, -(-count // recipe.shard_size)))
                offset, samples, captions = offset + size, samples + count, captions + len(lines)
            plan.store.require_room(plan.shard_count + sum(block.shards for block in blocks))
        return blocks, samples, captions

    @contextmanager
    def _rejecting(self) -> Iterator[Callable[[Rejection], None]]:
        deflater = zlib.compressobj(1)
        with self._plan.store.create(planning_file(self._number, "failures")) as file:

            def reject(rejection: Rejection) -> None:
                file.write(deflater.compress(json.dumps(rejection.stored()).encode() + b"\n"))

            yield reject
            file.write(deflater.flush())


def _only(chosen: list[bool], rows: list[Any], names: list[int]) -> _Named:
    return list(compress(rows, chosen)), list(compress(names, chosen))


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """A batch is thousands of objects that go by themselves. Searching them for cycles takes a tenth more."""
    first, *others = before = gc.get_threshold()
    gc.set_threshold(first and max(first, 50_000), *others)
    try:
        yield
    finally:
        gc.set_threshold(*before)


def _counted(parts: Iterator[Ordered], stage: Stage) -> Iterator[Ordered]:
    for part in parts:
        stage.done += part.task_count
        yield part


def _require_free_names(plan: Plan) -> None:
    """A shard is planned before it is written, so a file under a later shard's name is somebody else's."""
    for folder, form in SHARD_FOLDERS.items():
        for name, number in numbered_files(plan.store, folder, form).items():
            if number >= plan.shard_count:
                url = plan.store.url(f"{folder}/{name}")
                raise DatasetError(
                    f"{url} is not in the plan, and a new shard may need its name: move it away"
                )


def _filtered(recipe: Recipe, row: Row) -> Row:
    """The row, or its rejection for the length of its caption."""
    if not isinstance(row, Record) or not (length := len(row.caption)):
        return row
    if recipe.min_caption and length < recipe.min_caption:
        limit = f"below min_caption ({recipe.min_caption})"
    elif recipe.max_caption and length > recipe.max_caption:
        limit = f"above max_caption ({recipe.max_caption})"
    else:
        return row
    message = f"{row.source}: the caption has {length} characters, {limit}"
    return Rejection(row.row, row.source, row.start, row.end, Reason.FILTER_CAPTION, message)
