"""What a Ray cluster's driver spends on each shard that a node writes, and so the rate that it can carry.

The cluster is one that prep starts on this machine. The time is that of the driver's process, with all of
Ray's threads in it, from the end of planning until the dataset is published.
"""

import shutil
import statistics
import time
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from PIL import Image

import prep
from benchmarks.commands import copies
from benchmarks.harness import Bench
from prep.builder.assemble import Assembler
from prep.builder.plan.planner import Planner
from prep.engines.open import open_ray

_SHARD = 1000  # samples, by default
_SMALL = 12
_REJECTED = 10  # in each shard, as when 1% of the rows are bad
_MANY = 500  # shards
_TARGET = 100_000  # samples a second


class _Cost(NamedTuple):
    planning: float  # CPU seconds
    rest: float
    waited: float  # the seconds that the rest took on the clock


def run(bench: Bench) -> None:
    Image.effect_noise((224, 224), 20).save(still := bench.scratch / "still.jpg")
    with closing(open_ray(None)) as engine:
        slots = engine.slots(0)
        few, started = 3 * slots, time.process_time()
        time.sleep(3)
        idling = (time.process_time() - started) / 3

        def cost(shards: int, size: int, at_once: int, rounds: int) -> _Cost:
            manifest = _manifest(still, shards, size)
            runs = [_driver_cost(manifest, size, at_once) for _ in range(rounds)]
            return _Cost(*map(statistics.median, zip(*runs, strict=True)))

        cost(few, _SMALL, slots, 1)  # the nodes import their libraries
        # The driver sees no sample, so small shards can stand for full ones. All go out at once, as they
        # would to a large cluster.
        each = cost(_MANY, _SMALL, _MANY, bench.rounds).rest / _MANY
        bench.note(
            f"The driver's CPU time for {_MANY} shards of {_SMALL} samples, {_REJECTED} rejected in each",
            f"{1000 * each:.2f} ms a shard, publishing included. With {_SHARD:,} samples in each, one core"
            f" carries {_SHARD / each:,.0f} a second (target {_TARGET:,})",
        )
        small, full = (cost(few, size, slots, bench.rounds) for size in (_SMALL, _SHARD))
    bench.note(
        f"Whether a shard's size matters: a whole build of {few} shards",
        f"{1000 * small.rest:.0f} ms for shards of {_SMALL}, and {1000 * full.rest:.0f} ms for shards of"
        f" {_SHARD:,}. Ray's threads use {1000 * idling:.1f} ms a second even when nothing runs, which is"
        f" {1000 * idling * small.waited:.0f} and {1000 * idling * full.waited:.0f} ms of those",
    )
    bench.note(
        "Planning, which comes first", f"{few * _SHARD / full.planning:,.0f} rows a second of CPU time"
    )


def _manifest(still: Path, shards: int, size: int) -> Path:
    rows = [(still.with_name(f"absent-{n}.jpg"), "a caption") for n in range(_REJECTED)]
    for number in range(size - _REJECTED):
        rows.insert(0, (link := still.with_name(f"{number}.jpg"), "a caption"))
        if not link.exists():
            link.symlink_to(still)
    return copies(still.with_name(f"{shards}-{size}.csv"), rows, shards)


def _driver_cost(manifest: Path, size: int, at_once: int) -> _Cost:
    marks, add_rows = [time.process_time()], Planner.add_rows

    def plan(planner: Any, is_new: bool) -> None:
        add_rows(planner, is_new)
        marks.extend([time.process_time(), time.monotonic()])

    refusal = AssertionError("a sample passed through the driver")
    with patch.object(Planner, "add_rows", plan), patch.object(Assembler, "add", side_effect=refusal):
        out = manifest.with_suffix(".out")
        dataset = prep.build_dataset(manifest, out, engine="ray", workers=at_once, shard_size=size).dataset
    cost = _Cost(marks[1] - marks[0], time.process_time() - marks[1], time.monotonic() - marks[2])
    assert dataset.counts.rejected == _REJECTED * len(dataset.shards)
    shutil.rmtree(out)
    return cost
