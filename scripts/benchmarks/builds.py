"""Whole clips to JPEG shards of 8 uniform frames at 224 px."""

import math

from benchmarks.floor import floor
from benchmarks.harness import Bench
from benchmarks.peers import VIDEO_PEERS
from benchmarks.workload import CORES, WHOLE, Workload

FLOOR = "the floor: decoding the needed packets"


def run(bench: Bench) -> None:
    work = Workload(bench.scratch / "whole", [(clip, "a caption") for clip in bench.videos], bench.seconds)
    count = math.ceil(bench.seconds / 3 / floor(work.jobs(), CORES, 1)().seconds)
    beside = {FLOOR: floor(work.jobs(), CORES, count)}
    race = work.race(bench, "Building clips of 8 exact frames", VIDEO_PEERS, fast=True, beside=beside)
    running, whole = (race.rate(name) / race.rate(FLOOR) for name in ("prep", WHOLE))
    bench.note("The same, to the floor (target 90%)", f"{running:.0%}, and {whole:.0%} with the start-up")
