"""What a build would do, found out without writing anything."""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice

from prep.build.budget import Rejections
from prep.build.engine import Engine, Runner
from prep.build.execution import Execution
from prep.build.planner import group_rows
from prep.build.rows import Row
from prep.build.survey import Survey, media_exists
from prep.build.work import Built, Failure, Job, Task
from prep.manifest.manifest import Manifest
from prep.media.locations import is_url, is_web
from prep.recipe import Recipe
from prep.text.tokenizer import Tokenizer
from prep.values import Record, Rejection

_RECORDS_SHOWN = 5
_FILES_TRIED = 8
_STORE_REQUESTS = 200


@dataclass
class Preview:
    records: list[Record] = field(default_factory=list)
    rows: int = 0
    unselected: int = 0
    rejections: Rejections = field(default_factory=Rejections)
    spans: int = 0  # of the media that is not known to be missing
    found: int = 0
    missing: int = 0
    urls: int = 0  # never requested
    unchecked: int = 0
    samples: int | None = None  # these two are estimates, from a few files
    bytes: int | None = None


def preview(
    manifest: Manifest, recipe: Recipe, tokenizer: Tokenizer, engine: Engine, execution: Execution
) -> Preview:
    seen, survey = Preview(), Survey(manifest, download=True)

    def rows() -> Iterator[Row]:
        for row in manifest.rows():
            seen.rows += 1
            if isinstance(row, Record):
                yield row, None
            elif isinstance(row, Rejection):
                yield Failure.of_row(row, 0)
            else:
                seen.unselected += 1

    # Not located, so that they show how the file was read even when no media has arrived yet.
    records = (row for row in manifest.rows(locate=False) if isinstance(row, Record))
    seen.records = list(islice(records, _RECORDS_SHOWN))
    with closing(group_rows(rows(), recipe, survey, seen.rejections.add)) as grouping:
        present = (task for task in grouping.tasks(shuffle=0) if _count(task, seen))
        tried = list(islice(present, _FILES_TRIED))
        for _ in present:
            pass
    recipe = recipe.replace(frames=recipe.frames or survey.default_frames)
    job = Job(recipe, tokenizer, "pyav", "cpu", False, execution.timeout, execution.max_memory)
    with closing(Runner(engine, job, execution, tempfile.gettempdir())) as runner:
        _estimate(seen, [task._replace(samples=task.samples[:2]) for task in tried], runner)
    return seen


def _count(task: Task, seen: Preview) -> bool:
    """Whether the media is known to be there."""
    seen.spans += len(task.samples)
    if is_web(task.path):
        seen.urls += 1
    elif is_url(task.path) and not task.member and seen.found + seen.missing >= _STORE_REQUESTS:
        seen.unchecked += 1
    elif task.member or media_exists(task.path):
        seen.found += 1
        return True
    else:
        seen.missing += 1
        seen.spans -= len(task.samples)
    return False


def _estimate(seen: Preview, tasks: list[Task], runner: Runner) -> None:
    clips_a_span = 1.0
    if tasks and tasks[0].samples[0].clip is None:
        cuts = [
            (task, span, clips) for task, span, clips in runner.run(iter(tasks)) if isinstance(clips, list)
        ]
        clips_a_span = sum(len(clips) for *_, clips in cuts) / max(len(cuts), 1)
        tasks = [
            task._replace(samples=[span._replace(start=clips[0].start, end=clips[0].end, clip=0)])
            for task, span, clips in cuts
        ]
    sizes = [len(result.sample) for *_, result in runner.run(iter(tasks)) if isinstance(result, Built)]
    if sizes:
        seen.samples = round(seen.spans * clips_a_span)
        seen.bytes = seen.samples * sum(sizes) // len(sizes)
