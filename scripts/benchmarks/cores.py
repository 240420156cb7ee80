"""What more cores give to many clips, and to one large video alone."""

from functools import partial

from benchmarks.commands import build, write_manifest
from benchmarks.harness import Bench
from benchmarks.spans import pattern
from benchmarks.workload import CORES, Workload


def run(bench: Bench) -> None:
    work = Workload(bench.scratch / "whole", [(clip, "a caption") for clip in bench.videos], bench.seconds)
    contenders = {"prep": work.ours(), "prep, one worker": work.ours("--workers", 1)}
    bench.race(
        f"{CORES} workers, to one", contenders, items=len(work.rows), unit="clips", target=0.95 * CORES
    )

    video = pattern(bench.scratch / "large.mp4", "3840x2160", 40, "-g", 300, "-b:v", "40M")
    manifest = write_manifest(bench.scratch / "large.csv", [(video, "a caption")])
    contenders = {
        "prep": partial(build, manifest),
        "prep, one worker": partial(build, manifest, "--workers", 1),
    }
    bench.race(f"One 4K video, {CORES} cores to one", contenders, items=1, unit="clips")
