"""The driver's work and memory over a long build, and opening a large dataset."""

import shutil
import time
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


def open_large(bench: Bench, out: Path) -> None:
    """Ten million samples, as links to one real shard of a thousand."""
    repeat_first_shard(out, 10_000)
    loader_class, started = prep.Loader, time.perf_counter()
    loader, opened = loader_class(out, batch_size=32), time.perf_counter()
    next(iter(loader))
    figure = f"{opened - started:.2f} s, and {time.perf_counter() - opened:.2f} s more to the first batch"
    bench.note(f"Opening {32 * len(loader):,} samples (target 2 s)", figure)
