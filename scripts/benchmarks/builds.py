"""Whole clips to JPEG shards of 8 uniform frames at 224 px."""

import math

from benchmarks.floor import floor
from benchmarks.harness import Bench, Race
from benchmarks.peers import VIDEO_PEERS
from benchmarks.workload import CORES, WHOLE, Workload

FLOOR = "the floor: decoding the needed packets"


def run(bench: Bench) -> None:
    work = Workload(bench.scratch / "whole", [(clip, "a caption") for clip in bench.videos], bench.seconds)
    count = math.ceil(bench.seconds / 3 / floor(work.jobs(), CORES, 1)().seconds)
    beside = {FLOOR: floor(work.jobs(), CORES, count)}
    race = work.race(bench, "Build, uniform", VIDEO_PEERS, fast=True, beside=beside)
    pair = {name: race.runs[name] for name in ("prep", WHOLE, FLOOR)}
    bench.report(
        Race("Build, uniform, to the floor", race.items, "clips", 0.9, pair, {WHOLE: race.aside[WHOLE]})
    )
