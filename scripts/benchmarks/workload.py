"""Some rows of a manifest, made ready for prep and for each peer, with a check of the peers' frames."""

import json
import math
import os
import shutil
import sys
import tarfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.commands import build, copies, execute, write_manifest
from benchmarks.harness import Timing
from benchmarks.peers import SIZE, PeerTask
from prep import VideoReader

CORES = len(os.sched_getaffinity(0))


def members(folder: Path) -> dict[str, bytes]:
    found = {}
    for path in sorted(folder.glob("*.tar")):
        if path.stat().st_size:
            with tarfile.open(path) as tar:
                found |= {member.name: tar.extractfile(member).read() for member in tar}
    return found


class Workload:
    """A contender repeats the rows to fill `seconds`, and its time is given for one copy of them."""

    def __init__(self, folder: Path, rows: Sequence[Sequence[Any]], seconds: float) -> None:
        folder.mkdir()
        self.rows, self._folder, self._seconds = rows, folder, seconds
        build(write_manifest(folder / "once.csv", rows))
        stored = members(folder / "once.out/shards")
        self._samples = [json.loads(data) for name, data in stored.items() if name.endswith(".json")]
        self.aside: dict[str, str] = {}

    def ours(self, *flags: object) -> Callable[[], Timing]:
        manifest, count = self._folder / f"ours{''.join(map(str, flags))}.csv", 1
        while (seconds := build(copies(manifest, self.rows, count), *flags).seconds) < self._seconds:
            count = math.ceil(count * min(1.15 * self._seconds / seconds, 8))
        return lambda: _per_copy(build(manifest, *flags), count)

    def jobs(self, *, grouped: bool = True) -> list[PeerTask]:
        groups = defaultdict(list)
        for number, sample in enumerate(self._samples):
            groups[sample["source"] if grouped else number].append(sample)
        jobs = []
        for group in groups.values():
            times = {
                pair for one in group for pair in zip(one["frame_indices"], one["timestamps"], strict=True)
            }
            first, wanted = group[0], [sample["frame_indices"] for sample in group]
            by_number = {str(frame): seconds for frame, seconds in sorted(times)}
            jobs.append(PeerTask(first["source"], (first["width"], first["height"]), by_number, wanted))
        return jobs

    def peer(self, name: str, *, grouped: bool = True, check: bool = True) -> Callable[[], Timing]:
        jobs = self.jobs(grouped=grouped)
        count = max(math.ceil(self._seconds / self._run(name, jobs).seconds), 1)
        if check and (wrong := self._count_wrong(jobs)):
            self.aside[name] = f"{wrong} frames wrong or missing"
        return lambda: _per_copy(self._run(name, jobs * count), count)

    def _run(self, name: str, jobs: list[PeerTask]) -> Timing:
        shutil.rmtree(out := self._folder / "peer", ignore_errors=True)
        out.mkdir()
        (file := self._folder / "jobs.json").write_text(json.dumps(jobs))
        finished = execute(sys.executable, "-m", "benchmarks.peers", name, file, out, CORES)
        return Timing(float(finished.output), finished.child_mb)

    def _count_wrong(self, jobs: list[PeerTask]) -> int:
        """A frame is wrong when it is far from the one asked for, or much nearer to a neighbour of that."""
        stored, wrong = members(self._folder / "peer"), 0
        for number, job in enumerate(jobs):
            with VideoReader(job.path, size=SIZE) as reader:
                near = sorted(
                    {n for frame in job.frames for n in range(max(frame - 2, 0), min(frame + 3, len(reader)))}
                )
                truth = dict(zip(near, reader.read_frames(near).numpy().astype(np.float32), strict=True))
            for clip, wanted in enumerate(job.samples):
                for place, frame in enumerate(wanted):
                    if data := stored.get(f"{number}_{clip}.{place:03d}.jpg"):
                        pixels = np.asarray(Image.open(BytesIO(data)))
                        errors = {n: np.mean((truth[n] - pixels) ** 2) for n in truth if abs(n - frame) <= 2}
                        wrong += errors[frame] > min(2 * min(errors.values()), 650)  # 650 is 20 dB
                    else:
                        wrong += 1
        return wrong


def _per_copy(run: Timing, count: int) -> Timing:
    return run._replace(seconds=run.seconds / count)
