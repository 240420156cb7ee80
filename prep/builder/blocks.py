"""On a cluster, each node builds whole blocks of the plan, and writes their shards itself.

Only counts and rejections come back, so the driver's work is for each shard and not for each sample. The
receipts say what is done. Whatever the nodes leave, the driver builds afterwards in the usual way.
"""

import socket
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from prep.builder import receipts
from prep.builder.assemble import Assembler
from prep.builder.execution import TASK_MODULE, Execution
from prep.builder.plan.stored import Plan
from prep.builder.plan.tasks import BuiltSample, MediaTask
from prep.builder.receipts import BuildState
from prep.builder.runner import Runner, TaskSettings
from prep.dataset.info import SHARD_FOLDERS
from prep.engines.pool import open_local
from prep.errors import PrepError
from prep.manifest.rows import Rejection
from prep.media.locations import is_hub
from prep.media.store import Store
from prep.progress import Progress

if TYPE_CHECKING:
    from prep.engines.ray import RayEngine

Shards = dict[int, int]  # those of one block that are to be built, with their planned samples

_READ_BY_DRIVER = (
    "it has to read the media, which is in Parquet cells, streamed archives or bytes from Python"
)


class BlockJob(NamedTuple):
    store: Store
    claim: str  # the driver's, which a node finds only if it sees the same folder
    plannings: int
    settings: TaskSettings
    execution: Execution


class BuiltBlock(NamedTuple):
    samples: int  # built or rejected
    rejections: list[Rejection]


def choose_blocks(plan: Plan, state: BuildState, job: BlockJob, slots: int) -> list[Shards] | str:
    """The blocks for the nodes, or why there are none. Repairs stay with the driver."""
    if is_hub(plan.store.root):
        return "the dataset is on the hub"
    if job.execution.download:
        return "it does the downloads"
    # A shard from before a retry must leave out the rows that the retry took over, so it is a repair too.
    last_retry = max((one.number for one in plan.plannings if one.retried), default=0)
    fresh, blocks = state.pending.keys() - state.replaced.keys(), []
    for planning in plan.plannings[last_retry:]:
        if planning.swept and not fresh.isdisjoint(planning.shards):
            return _READ_BY_DRIVER
        ends = accumulate((block.shards for block in planning.blocks), initial=planning.first_shard)
        for first, block in zip(ends, planning.blocks, strict=False):
            if shards := {n: state.pending[n] for n in range(first, first + block.shards) if n in fresh}:
                blocks.append(shards)
    if blocks and _needs_driver(plan.tasks(blocks[0])):
        return _READ_BY_DRIVER
    if len(blocks) < slots:
        return f"there are too few new shards to keep {slots:,} workers busy"
    return blocks


def build_blocks(
    engine: "RayEngine", job: BlockJob, blocks: list[Shards], slots: int, progress: Progress
) -> Generator[BuiltBlock, None, None]:
    """Each block as it is finished. Once most of them fail, no more are sent."""
    sent: dict[int, Shards] = {}  # the unfinished ones, by their first shard
    done = failed = 0

    def sending() -> Iterator[Shards]:
        for shards in blocks:
            if failed < done + slots:
                yield sent.setdefault(min(shards), shards)

    try:
        with closing(engine.spread(build_block, job, sending(), job.settings.gpu_share, slots)) as results:
            for shards, result in results:
                if isinstance(result, BuiltBlock):
                    done += 1
                    del sent[min(shards)]
                    yield result
                elif (failed := failed + 1) == 1:
                    progress.tell(f"Some shards were left to this machine, because {result}.")
                    progress.note(f"A node could not write its shards: {result}")
    finally:
        if numbers := "|".join(f"{number:06d}" for shards in sent.values() for number in shards):
            for folder in (*SHARD_FOLDERS, receipts.FOLDER):
                job.store.remove_matching(folder, rf"({numbers})\.(tar|npy|parquet|json)", drafts_only=True)


def build_block(job: BlockJob, shards: Shards) -> BuiltBlock | str:
    """This runs on a node. A string says why the block is not finished."""
    try:
        if not job.store.exists(job.claim):
            return f"{socket.gethostname()} does not see {job.store.root}"
        key = job.claim, job.plannings
        if key not in _builders:
            _close_builders()
            _builders[key] = _Builder(job)
        return _builders[key].build(shards)
    except (OSError, PrepError) as error:
        _close_builders()  # its worker may be in the middle of a task
        return f"{socket.gethostname()} failed: {error}"


class _Builder:
    """The plan and a worker, which a node's process keeps from one block to the next."""

    def __init__(self, job: BlockJob) -> None:
        self._decoder, execution = job.settings.decoder, job.execution.replace(workers=1)
        with ExitStack() as stack:
            engine = stack.enter_context(closing(open_local(TASK_MODULE)))
            self._plan = Plan(job.store)
            self._runner = stack.enter_context(closing(Runner(engine, job.settings, execution)))
            self.close = stack.pop_all().close

    def build(self, shards: Shards) -> BuiltBlock | str:
        if _needs_driver(tasks := list(self._plan.tasks(shards))):
            return _READ_BY_DRIVER
        rejections: list[Rejection] = []
        with closing(Assembler(self._plan, shards, self._decoder)) as assembler:
            for task, sample, result in self._runner.run(tasks):
                if not isinstance(result, BuiltSample):
                    rejections += (result := sample.rejections(task.subject, result))
                assembler.add(sample, result)
            assembler.wait()
        return BuiltBlock(sum(shards.values()), rejections)


_builders: dict[tuple[str, int], _Builder] = {}


def _close_builders() -> None:
    while _builders:
        _builders.popitem()[1].close()


def _needs_driver(tasks: Iterable[MediaTask]) -> bool:
    return not all(task.subject.is_direct for task in tasks)
