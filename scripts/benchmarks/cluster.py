"""What a Ray cluster's driver spends on each shard that a node writes, and so the rate that it can carry.

The cluster is one that prep starts on this machine. The time is that of the driver's process, with all of
Ray's threads in it, from the end of planning until the dataset is published.
"""

import shutil
import statistics
import time
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest.mock import patch

from PIL import Image

import prep
from benchmarks.commands import copies
from benchmarks.harness import Bench
from prep.build.assemble import Assembler
from prep.build.plan.planner import Planner
from prep.engines.engine import open_ray

_SHARD = 1000  # samples, by default
_REJECTED = 10  # in each shard
_TARGET = 100_000  # samples a second


def run(bench: Bench) -> None:
    Image.effect_noise((224, 224), 20).save(still := bench.scratch / "still.jpg")
    with closing(open_ray(None)) as engine:
        slots = engine.slots(0)
        _driver_seconds(_manifest(still, 4 * slots, 12), 12, slots)  # the nodes import their libraries
        # The driver sees no sample, so small shards show its cost for many, all sent at once as to a large
        # cluster. Full ones show that the size adds nothing but the idling of Ray's threads meanwhile.
        for shards, size, at_once in ((500, 12, 500), (5 * slots, _SHARD, slots)):
            manifest = _manifest(still, shards, size)
            runs = [_driver_seconds(manifest, size, at_once) for _ in range(bench.rounds)]
            planning, rest = map(statistics.median, zip(*runs, strict=True))
            bench.note(
                f"The driver's CPU time for {shards:,} shards of {size:,}, {at_once:,} at a time",
                f"{1000 * rest / shards:.2f} ms a shard, publishing included. With {_SHARD:,} samples in"
                f" each, one core carries {_SHARD * shards / rest:,.0f} a second (target {_TARGET:,})",
            )
    bench.note("Planning, which comes first", f"{shards * size / planning:,.0f} rows a second of CPU time")


def _manifest(still: Path, shards: int, size: int) -> Path:
    rows = [(still.with_name(f"absent-{n}.jpg"), "a caption") for n in range(_REJECTED)]
    for number in range(size - _REJECTED):
        rows.insert(0, (link := still.with_name(f"{number}.jpg"), "a caption"))
        if not link.exists():
            link.symlink_to(still)
    return copies(still.with_name(f"{shards}-{size}.csv"), rows, shards)


def _driver_seconds(manifest: Path, size: int, at_once: int) -> tuple[float, float]:
    """Until the plan is stored, and from then on."""
    marks, add_rows = [time.process_time()], Planner.add_rows

    def plan(planner: Any) -> None:
        add_rows(planner)
        marks.append(time.process_time())

    refusal = AssertionError("a sample passed through the driver")
    with patch.object(Planner, "add_rows", plan), patch.object(Assembler, "add", side_effect=refusal):
        out = manifest.with_suffix(".out")
        dataset = prep.build_dataset(manifest, out, engine="ray", workers=at_once, shard_size=size).dataset
    seconds = marks[1] - marks[0], time.process_time() - marks[1]
    assert dataset.counts.rejected == _REJECTED * len(dataset.shards)
    shutil.rmtree(out)
    return seconds
