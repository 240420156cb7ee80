"""The sampling modes that `builds` leaves out, against PyAV's uniform frames."""

from benchmarks.harness import Bench, Race
from benchmarks.workload import Workload


def run(bench: Bench) -> None:
    work = Workload(bench.scratch / "whole", [(clip, "a caption") for clip in bench.videos], bench.seconds)
    ours = {"random": work.ours("--sampling", "random"), "fps": work.ours("--sampling", "fps", "--fps", 4)}
    runs = bench.measure(ours | {"PyAV": work.peer("PyAV")})
    for mode in ours:
        pair = {"prep": runs[mode], "PyAV": runs["PyAV"]}
        bench.report(Race(f"Build, {mode}", len(work.rows), "clips", None, pair, work.aside))
