"""The sampling modes that choose frames for being cheap, against peers that are asked for the same frames."""

from benchmarks.harness import Bench, Race
from benchmarks.peers import KEYFRAME_PEERS, VIDEO_PEERS
from benchmarks.workload import Workload

# The FFmpeg command and torchcodec's other settings are slower than these wherever `builds` races them.
_SEEKING = [name for name in VIDEO_PEERS if name.startswith(("PyAV", "decord", "torchcodec, approximate"))]


def run(bench: Bench) -> None:
    rows = [(clip, "a caption") for clip in bench.videos]
    uniform = Workload(bench.scratch / "uniform", rows, bench.seconds).peer("PyAV")
    other_frames = bench.measure({"PyAV, uniform frames": uniform}, rounds=1)
    for mode, peers in (("cheapest", _SEEKING), ("keyframes", [*KEYFRAME_PEERS, *_SEEKING])):
        work = Workload(bench.scratch / mode, rows, bench.seconds, "--sampling", mode)
        race = work.race(bench, f"Build, {mode}, to peers that take the same frames", peers)
        unlike = Race(mode, race.items, "clips", None, {"prep": race.runs["prep"]} | other_frames)
        bench.note(f"{mode}, to PyAV's uniform frames, which are other work", f"{unlike.ratio:.1f}x")
