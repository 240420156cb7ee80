"""How long the shortest commands take."""

from statistics import median

from benchmarks.commands import build, prep, write_manifest
from benchmarks.harness import Bench


def run(bench: Bench) -> None:
    smallest = min(bench.videos, key=lambda clip: clip.stat().st_size)
    manifest = write_manifest(bench.scratch / "one.csv", [(smallest, "a caption")])
    commands = {
        "prep --help (target 0.3 s)": lambda: prep("--help"),
        "One small clip (target 1 s)": lambda: build(manifest),
    }
    for title, runs in bench.measure(commands, 3 * bench.rounds).items():
        bench.note(title, f"{median(run.seconds for run in runs):.2f} s")
