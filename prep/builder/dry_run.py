"""What a build would do, found out without writing anything."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import islice

from prep.builder.context import Context
from prep.builder.plan.planner import group_rows
from prep.builder.plan.survey import Survey
from prep.builder.plan.tasks import BuiltSample, MediaTask
from prep.builder.receipts import RejectionTally
from prep.builder.runner import Runner
from prep.builder.sweep import Sweep
from prep.errors import MediaError, Reason
from prep.manifest.rows import Record, Rejection
from prep.media.parquet import ParquetCell
from prep.media.stream import SoughtMember

_RECORDS_SHOWN = 5
_FILES_TRIED = 8
_STORE_REQUESTS = 200
_STREAMED_BYTES = 128 << 20  # of the archives that have no directory


@dataclass
class Preview:
    records: list[Record] = field(default_factory=list)
    rows: int = 0
    unselected: int = 0
    rejections: RejectionTally = field(default_factory=RejectionTally)
    spans: int = 0  # of the media that is not known to be missing
    found: int = 0
    missing: int = 0
    urls: int = 0  # never requested
    unchecked: int = 0
    samples: int | None = None  # these two are estimates, from a few files
    bytes: int | None = None


def preview(context: Context) -> Preview:
    manifest, recipe = context.manifest, context.settings.recipe
    seen, survey = Preview(), Survey(manifest, download=True)

    def rows() -> Iterator[Record | Rejection]:
        for row in manifest.rows():
            seen.rows += 1
            if isinstance(row, Record | Rejection):
                yield row
            else:
                seen.unselected += 1

    # Not located, so that they show how the file was read even when no media has arrived yet.
    records = (row for row in manifest.rows(locate=False) if isinstance(row, Record))
    seen.records = list(islice(records, _RECORDS_SHOWN))
    with ExitStack() as stack:
        grouping = stack.enter_context(closing(group_rows(rows(), recipe, survey, seen.rejections.add)))
        context = replace(
            context,
            settings=context.settings.model_copy(update={"decoder": "pyav", "device": "cpu"}),
            execution=context.execution.replace(download=False),
            scratch=stack.enter_context(tempfile.TemporaryDirectory(prefix="prep-")),
        )
        if recipe.frames is None:
            recipe = recipe.replace(frames=context.video_frames if survey.moves(context, recipe) else 1)
        runner = stack.enter_context(closing(context.runner(recipe)))
        sweep = stack.enter_context(closing(context.passing_sweep(runner, recipe)))
        # Cells from all over a table would cost a row group each.
        shuffle = None if ParquetCell in survey.member_types else 0
        streamed, is_all = list[MediaTask](), False
        if SoughtMember in survey.member_types:
            streamed, is_all = sweep.try_out(grouping.tasks(shuffle), _FILES_TRIED, _STREAMED_BYTES)
        present = (task for task in grouping.tasks(shuffle) if _count(task, seen, sweep, is_all))
        tried = [*streamed, *islice(present, _FILES_TRIED - len(streamed))]
        for _ in present:
            pass
        _estimate(seen, [task._replace(items=task.items[:2]) for task in tried], runner)
    return seen


def _count(task: MediaTask, seen: Preview, sweep: Sweep, swept_all: bool) -> bool:
    """Whether the media is known to be there, and can be tried by itself."""
    seen.spans += len(task.items)
    if task.subject.is_streamed:
        if not isinstance(error := sweep.locate(task.subject), MediaError):
            seen.found += 1
        elif swept_all:
            seen.missing += 1
            seen.spans -= len(task.items)
            for sample in task.items if error.reason is not Reason.MISSING else []:
                for rejection in sample.rejections(task.subject, error):
                    seen.rejections.add(rejection)
        else:
            seen.unchecked += 1
    elif task.subject.needs_download:
        seen.urls += 1
    elif task.subject.is_remote and not task.subject.member and seen.found + seen.missing >= _STORE_REQUESTS:
        seen.unchecked += 1
    elif task.subject.exists():
        seen.found += 1
        return True
    else:
        seen.missing += 1
        seen.spans -= len(task.items)
    return False


def _estimate(seen: Preview, tasks: list[MediaTask], runner: Runner) -> None:
    clips_a_span = 1.0
    if tasks and tasks[0].items[0].clip is None:
        cuts = [
            (task, span, clips) for task, span, clips in runner.run(iter(tasks)) if isinstance(clips, list)
        ]
        clips_a_span = sum(len(clips) for *_, clips in cuts) / max(len(cuts), 1)
        tasks = [
            task._replace(items=[span._replace(start=clips[0].start, end=clips[0].end, clip=0)])
            for task, span, clips in cuts
        ]
    sizes = [len(result.packed) for *_, result in runner.run(iter(tasks)) if isinstance(result, BuiltSample)]
    if sizes:
        seen.samples = round(seen.spans * clips_a_span)
        seen.bytes = seen.samples * sum(sizes) // len(sizes)
