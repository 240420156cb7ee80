"""Planning and resuming millions of rows, opening a large dataset, and memory over a long build."""

import shutil
import time
from itertools import chain
from pathlib import Path

import prep
from benchmarks import commands
from benchmarks.harness import Bench
from benchmarks.tables import repeat_first_shard


def driver_load(bench: Bench) -> None:
    """Where every sample passes through the driver, its own time limits the rate."""
    manifest = commands.copies(
        bench.scratch / "load.csv", [(clip, "a caption") for clip in bench.videos], 100
    )
    started = time.process_time()
    result = prep.build_dataset(manifest, bench.scratch / "load", sampling="keyframes")
    each = (time.process_time() - started) / result.built
    size = sum(shard.bytes for shard in result.dataset.shards) / result.built
    bench.note("The driver's own work", f"{1000 * each:.2f} ms a sample of {size / 1000:.0f} kB")


def run(bench: Bench) -> None:
    driver_load(bench)
    clip = min(bench.videos, key=lambda video: video.stat().st_size)
    for count in (1000, 10_000):
        manifest = commands.copies(bench.scratch / "long.csv", [(clip, "a caption")], count)
        shutil.rmtree(out := bench.scratch / "long", ignore_errors=True)
        done = commands.prep("build", manifest, out, "--sampling", "keyframes")
        bench.note(f"Building {count:,} clips", f"driver {done.own_mb:.0f} MB, worker {done.child_mb:.0f} MB")
    open_large(bench, out)
    for count in (1_000_000, 10_000_000):
        plan(bench, clip, count)


def plan(bench: Bench, clip: Path, count: int) -> None:
    """Only the first file exists, so a budget of no rejections ends each command at its first result."""
    rows = (
        (f"videos/{n // 1000:05d}/{n}.mp4", f"clip {n} shows a dog that runs in a park", 1, 5)
        for n in range(1, count)
    )
    manifest, out = (
        commands.write_manifest(bench.scratch / "rows.csv", chain([(clip, "a")], rows)),
        bench.scratch / "planned",
    )
    for step in ("Planning", "Resuming"):
        done = commands.prep("build", manifest, out, "--max-rejected", 0, status=1)
        size = sum(file.stat().st_size for file in out.glob("plan/*.*"))
        bench.note(
            f"{step} {count:,} rows",
            f"{done.seconds:.1f} s, driver {done.own_mb:.0f} MB, plan {size / 1e6:.0f} MB",
        )
    shutil.rmtree(out)


def open_large(bench: Bench, out: Path) -> None:
    """Ten million samples, as links to one real shard of a thousand."""
    repeat_first_shard(out, 10_000)
    loader_class, started = prep.Loader, time.perf_counter()
    loader, opened = loader_class(out, batch_size=32), time.perf_counter()
    next(iter(loader))
    figure = f"{opened - started:.2f} s, and {time.perf_counter() - opened:.2f} s more to the first batch"
    bench.note(f"Opening {32 * len(loader):,} samples (target 2 s)", figure)
