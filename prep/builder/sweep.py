"""Building from media that cannot be read in the order of the shards.

A `tar.gz` is read once, from front to back, and each member that some row names is built as it goes by. The
samples are held on disk until all archives are read: only then is it known that no second member has the
name, and that the gzip's checksum holds. They then go into the shards in the planned order, so one shard is
open at a time and the bytes are those that loose files give. Shuffled Parquet rows take the same way.
"""

import json
import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cached_property
from itertools import chain, groupby
from typing import cast

from isal.isal_zlib import crc32

from prep.builder.fetching import ReadAhead, refusal
from prep.builder.held import HeldSamples
from prep.builder.plan.tasks import MediaTask, PlannedSample
from prep.builder.runner import Outcomes, Runner, Tasks
from prep.engines.engine import Done
from prep.errors import MediaError, Reason
from prep.media.members import Archives, Namesake, member_path, stem_of
from prep.media.parquet import ParquetCell
from prep.media.ref import MediaRef
from prep.media.store import Store
from prep.media.stream import SoughtMember, stream_members
from prep.media.tar import TarMember
from prep.progress import Progress
from prep.recipe import Recipe

_WORKERS_A_READER = 8
_MOST_READERS = 8


def is_swept(member_type: type, recipe: Recipe) -> bool:
    """Parquet is in the planned order already, unless it is shuffled, or must be cut before it is planned."""
    out_of_turn = recipe.shuffle is not None or recipe.cut != "none"
    return member_type is SoughtMember or (member_type is ParquetCell and out_of_turn)


class Sweep:
    """A runner whose `read` does the work on such media, for `run` to hand out."""

    def __init__(self, runner: Runner, recipe: Recipe, path: str, salt: str) -> None:
        self._runner, self._recipe, self._path, self._salt = runner, recipe, path, salt
        self.size = runner.size
        self._roots: dict[str, Archives] = {}
        self._counting = threading.Lock()
        self._running: Counter[str] = Counter()  # by archive, the samples that have no result yet
        self._ended: deque[tuple[str, str]] = deque()  # archives that were read to a sound end

    @cached_property
    def _held(self) -> HeldSamples:
        return HeldSamples(self._path, self._salt)

    def read(self, tasks: Iterable[MediaTask], progress: Progress, *, build_clips: bool = False) -> None:
        """With `build_clips`, media that is cut is also built while its bytes are here."""
        if not (total := self._held.want(self._wanted(tasks))):
            return
        sources = [self._members(root, archive) for root, archive in self._unread()]
        threads = min(self.size // _WORKERS_A_READER + 1, _MOST_READERS)
        clips: deque[MediaTask] = deque()

        def clips_first(rest: Iterable[MediaTask | Done]) -> Tasks:
            for task in chain(rest, [None]):
                while clips:
                    yield clips.popleft()
                if task is not None:
                    yield task

        before = self._held.sql("SELECT count(DISTINCT id) FROM results JOIN wanted USING (id)")[0][0]
        with (
            progress.stage("Reading archives", "samples", total, before) as stage,
            closing(ReadAhead([*sources, self._cells()], threads)) as ahead,
        ):
            for rest in (ahead, ()):  # the last clips are cut after the last member has gone out
                for task, sample, result in self._runner.run(clips_first(rest)):
                    self._held.put(sample, self._content(task.subject), result)
                    found = result if build_clips and isinstance(result, list) else []
                    if cut := sample.clips(found):
                        # A download is removed with its task, so it must be fetched again.
                        data = task.content if isinstance(task.content, bytes) else None
                        clips.append(task._replace(items=cut, content=data))
                    stage.done += not build_clips or sample.clip is None
                    self._count(task.subject.location, len(cut) - 1)
                    self._note_finished()
        self._note_finished()

    def try_out(self, tasks: Iterable[MediaTask], count: int, budget: int) -> tuple[list[MediaTask], bool]:
        """Some tasks from the archives' first `budget` bytes, and whether that was all of the archives."""
        self._held.want(self._wanted(tasks))
        found, left = list[MediaTask](), [budget]
        for root, archive in self._unread():
            for task in self._members(root, archive, left):
                found += [task] if isinstance(task, MediaTask) and len(found) < count else []
            if left[0] < 0:
                return found, False
        return found, True

    def run(self, tasks: Iterable[MediaTask | Done]) -> Outcomes:
        return self._runner.run(routed for task in tasks for routed in self._routed(task))

    def locate(self, media: MediaRef) -> str | MediaError:
        """The content that a swept medium was found to have, or why it has none."""
        if not isinstance(sought := media.member, SoughtMember):
            return ""
        archives = self._roots[media.location]
        query = "SELECT archive, path, content FROM members WHERE stem = ? AND root = ?"
        seen = (Namesake(*row) for row in self._held.sql(query, _place(media), media.location))
        try:
            chosen = archives.choose(sought, (one for one in seen if one.archive in archives.streams))
        except MediaError as error:
            return error
        if chosen is None:
            return archives.absent(f"no {'media' if sought.holds else 'file'} called {sought.name!r}")
        if (problem := archives.problems.get(chosen.archive)) and problem.reason is Reason.DAMAGED:
            return MediaError(problem.reason, f"it is in {chosen.archive}, and {problem.message}")
        return chosen.content

    def close(self, *, done: bool = False) -> None:
        """`done` says that all held samples are in their shards."""
        if held := self.__dict__.pop("_held", None):
            held.close()
            if done:
                Store(self._path).remove("")

    def _wanted(self, tasks: Iterable[MediaTask]) -> Iterator[tuple[bytes, str, PlannedSample]]:
        for task in tasks:
            if is_swept(type(member := task.subject.member), self._recipe):
                if isinstance(member, SoughtMember) and task.subject.location not in self._roots:
                    self._roots[task.subject.location] = Archives(task.subject.location)
                place, media = _place(task.subject), json.dumps(task.subject.stored())
                yield from ((place, media, sample) for sample in task.items)

    def _unread(self) -> Iterator[tuple[str, str]]:
        finished = set(self._held.sql("SELECT root, archive FROM finished"))
        pairs = ((root, archive) for root, archives in self._roots.items() for archive in archives.streams)
        return (pair for pair in pairs if pair not in finished)

    def _tasks_at(self, place: bytes) -> Iterator[MediaTask]:
        """A task has one step, so one medium may give two."""
        rows = self._held.sql("SELECT media, sample FROM wanted WHERE place = ? ORDER BY media, rowid", place)
        pairs = ((media, PlannedSample(*json.loads(sample))) for media, sample in rows)
        for (media, _), group in groupby(pairs, key=lambda pair: (pair[0], pair[1].step)):
            yield MediaTask(MediaRef.restore(*json.loads(media)), [sample for _, sample in group])

    def _members(self, root: str, archive: str, left: list[int] | None = None) -> Tasks:
        """The tasks for one archive, with their bytes. It stops when the bytes in `left` are used up."""
        archives, held = self._roots[root], self._held
        held.sql("DELETE FROM members WHERE archive = ? AND root = ?", archive, root)
        try:
            for member, read in stream_members(archive):
                if left:
                    left[0] -= member.size + 512
                    if left[0] < 0:
                        return
                path = member_path(member.name) or ""
                tasks = [
                    task
                    for task in self._tasks_at(stem_of(path))
                    if task.subject.location == root and archives.rank(task.subject.member, archive, path)
                ]
                if not tasks:
                    continue
                data = refusal(member.size, self._runner.execution.max_download) or read()
                content = f"{member.size} {crc32(data) if isinstance(data, bytes) else 'refused'}"
                seen = stem_of(path), root, archive, member.offset, path, content
                held.sql("INSERT INTO members VALUES (?, ?, ?, ?, ?, ?)", *seen)
                for task in tasks:
                    if samples := [sample for sample in task.items if not held.has(sample, content)]:
                        self._count(archive, len(samples))
                        task = MediaTask(MediaRef(archive, member._replace(name=path)), samples)
                        yield (
                            task.failed(data) if isinstance(data, MediaError) else task._replace(content=data)
                        )
                del data  # or it stays in memory while the next member is read
        except MediaError as error:
            archives.problems[archive] = error
        else:
            self._ended.append((root, archive))

    def _cells(self) -> Iterator[MediaTask]:
        """In the order of their files. The runner fetches their bytes."""
        query, last = "SELECT DISTINCT place FROM wanted WHERE place > ? ORDER BY place LIMIT 1000", b"\xff"
        while places := self._held.sql(query, last):
            for (last,) in places:
                for task in self._tasks_at(last):
                    if samples := [sample for sample in task.items if not self._held.has(sample, "")]:
                        yield task._replace(items=samples)

    def _content(self, media: MediaRef) -> str:
        if not isinstance(member := media.member, TarMember):
            return ""
        query = "SELECT content FROM members INDEXED BY by_stem WHERE stem = ? AND archive = ? AND offset = ?"
        return self._held.sql(query, stem_of(member.name), media.location, member.offset)[0][0]

    def _count(self, archive: str, change: int) -> None:
        with self._counting:
            self._running[archive] += change

    def _note_finished(self) -> None:
        """A resumed build does not read those archives again."""
        for root, archive in [pair for pair in self._ended.copy() if not self._running[pair[1]]]:
            self._ended.remove((root, archive))
            self._held.sql("REPLACE INTO finished VALUES (?, ?)", root, archive)
            self._held.commit()

    def _routed(self, task: MediaTask | Done) -> Tasks:
        if isinstance(task, Done) or not is_swept(type(member := task.subject.member), self._recipe):
            yield task
        elif not isinstance(found := self.locate(task.subject), MediaError):
            yield from (Done([(task, sample, self._held.get(sample, found))]) for sample in task.items)
        # A row that was built from its URL is known by its name, which saves downloading it again.
        elif getattr(member, "url", None) and found.reason is Reason.MISSING and not task.items[0].asks:
            yield task._replace(subject=MediaRef(cast(SoughtMember, member).url or ""))
        else:
            yield task.failed(found)


def _place(media: MediaRef) -> bytes:
    """What a member is looked up by, or a cell sorted by. No UTF-8 name starts as a cell's place does."""
    if isinstance(member := media.member, ParquetCell):
        return b"\xff%b\0%09d%09d" % (media.location.encode(), member.group, member.row)
    assert isinstance(member, SoughtMember)
    return stem_of(member.name, not member.holds)
