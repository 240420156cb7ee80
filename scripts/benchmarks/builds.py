"""Whole clips to JPEG shards of 8 frames at 224 px, in each sampling mode."""

import math

from benchmarks.floor import floor
from benchmarks.harness import Bench, Race
from benchmarks.peers import VIDEO_PEERS
from benchmarks.workload import CORES, Workload

KEYFRAMES, FLOOR, ALONE = "FFmpeg, keyframes alone", "decoding the needed packets", "prep, one worker"


def run(bench: Bench) -> None:
    work = Workload(bench.scratch / "whole", [(clip, "a caption") for clip in bench.videos], bench.seconds)
    targets = {"uniform": 1.7, "cheapest": 2.5, "keyframes": 9}
    contenders = {f"prep, {mode}": work.ours("--sampling", mode) for mode in targets}
    contenders[FLOOR] = floor(
        work.jobs(), CORES, math.ceil(bench.seconds / floor(work.jobs(), CORES, 1)().seconds)
    )
    contenders |= {name: work.peer(name) for name in VIDEO_PEERS}
    contenders |= {KEYFRAMES: work.peer(KEYFRAMES, check=False), ALONE: work.ours("--workers", 1)}
    runs = bench.measure(contenders)

    def report(title: str, target: float | None, *names: str) -> None:
        bench.report(
            Race(title, len(work.rows), "clips", target, {name: runs[name] for name in names}, work.aside)
        )

    for mode, target in targets.items():
        report(f"Build, {mode}", target, f"prep, {mode}", *VIDEO_PEERS)
    report("keyframes, to FFmpeg's keyframes", None, "prep, keyframes", KEYFRAMES)
    report("uniform, to the floor", 0.9, "prep, uniform", FLOOR)
    report(f"{CORES} workers, to one", 0.95 * CORES, "prep, uniform", ALONE)
