"""Timing whole commands, with the peak memory of their largest process."""

import csv
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Timing
from prep.dataset.reader import Selection


class Finished(NamedTuple):
    seconds: float
    own_mb: float
    child_mb: float  # the largest descendant
    output: str
    cpu_seconds: float

    def costs(self) -> str:
        return f"{self.seconds:.1f} s, {self.cpu_seconds:.1f} s of CPU, {self.own_mb:.0f} MB"


def _peaks(pid: int) -> dict[int, float]:
    peaks = {}
    with suppress(OSError, IndexError):
        peaks[pid] = int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                peaks |= _peaks(int(child))
    return peaks


def execute(*command: object, status: int = 0) -> Finished:
    peaks: dict[int, float] = {}
    started, ended, before = time.perf_counter(), threading.Event(), os.times()
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = subprocess.Popen(list(map(str, command)), text=True, cwd=Path(__file__).parents[1], **streams)

    def watch() -> None:
        while not ended.wait(0.25):
            peaks.update(_peaks(process.pid))

    threading.Thread(target=watch, daemon=True).start()
    output, errors = process.communicate()
    seconds = time.perf_counter() - started
    ended.set()
    if process.returncode != status:
        raise RuntimeError(f"{' '.join(map(str, command))} failed: {errors}")
    cpu = sum(os.times()[2:4]) - sum(before[2:4])
    return Finished(seconds, peaks.pop(process.pid, 0), max(peaks.values(), default=0), output, cpu)


def prep(*arguments: object, status: int = 0) -> Finished:
    return execute(sys.executable, "-m", "prep", *arguments, status=status)


def build(manifest: Path, *flags: object) -> Timing:
    """A build that must reject nothing. Its dataset stays beside the manifest, as `.out`."""
    shutil.rmtree(out := manifest.with_suffix(".out"), ignore_errors=True)
    finished = prep("build", manifest, out, *flags)
    assert not Selection(out).info.counts.rejected, finished.output
    return Timing(finished.seconds, max(finished.own_mb, finished.child_mb))


def build_cpu_time(manifest: Path, *flags: object) -> Timing:
    """The CPU seconds of all the processes of a build."""
    shutil.rmtree(out := manifest.with_suffix(".out"), ignore_errors=True)
    command = sys.executable, "-m", "prep", "build", manifest, out, *flags
    finished = execute(sys.executable, "-m", "benchmarks.cpu_time", *command)
    assert not Selection(out).info.counts.rejected, finished.output
    return Timing(float(finished.output.split()[-1]), finished.child_mb)


def write_manifest(path: Path, rows: Iterable[Sequence[object]]) -> Path:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["video", "caption", "start", "end"])
        writer.writerows([*row, "", ""][:4] for row in rows)
    return path


def copies(manifest: Path, rows: Sequence[Sequence[object]], count: int) -> Path:
    """The rows `count` times over, each time through other links, so that every copy is decoded."""
    (folder := manifest.with_suffix(".links")).mkdir(exist_ok=True)
    linked = []
    for copy in range(count):
        for path, *rest in rows:
            link = folder / f"{copy}-{Path(str(path)).name}"
            with suppress(FileExistsError):
                link.symlink_to(str(path))
            linked.append((link, *rest))
    return write_manifest(manifest, linked)
