"""Some rows of a manifest, raced by prep and its peers. The FFmpeg command judges everyone's frames."""

import json
import math
import os
import shutil
import tarfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.commands import build, copies, write_manifest
from benchmarks.harness import Bench, Race, Timing
from benchmarks.peers import PeerTask, ffmpeg_frames, run_peer
from benchmarks.profiles import profile
from prep.builder.plan.tasks import MediaTask, PlannedSample
from prep.builder.runner import TaskSettings
from prep.builder.task import run_task
from prep.dataset.reader import Selection
from prep.media.ref import MediaRef
from prep.text.pretrained import load_pretrained

CORES = len(os.sched_getaffinity(0))
FAST, WHOLE = "prep --decoding fast", "prep, with its start-up"
_AROUND = 2  # frames on either side of a wanted one, which a wrong frame would be nearer to
_CLOSE = 1.25  # PyAV always runs every round; another peer, if its first run is this close to the best


def members(folder: Path) -> dict[str, bytes]:
    found = {}
    for path in sorted(folder.glob("*.tar")):
        if path.stat().st_size:
            with tarfile.open(path) as tar:
                found |= {member.name: tar.extractfile(member).read() for member in tar}
    return found


class Workload:
    """A contender repeats the rows to fill its time, which is then given for one copy of them.

    prep runs with `flags`, and the peers are asked for the frames that it chose.
    """

    def __init__(self, folder: Path, rows: Sequence[Sequence[Any]], seconds: float, *flags: object) -> None:
        folder.mkdir()
        self.rows, self._folder, self._seconds, self._flags = rows, folder, seconds, flags
        self._once = build(write_manifest(folder / "once.csv", rows), *flags).seconds
        stored = members(folder / "once.out/shards")
        self._samples = {
            name.removesuffix(".json"): json.loads(data) for name, data in stored.items() if ".json" in name
        }
        self.aside: dict[str, str] = {}

    def race(
        self,
        bench: Bench,
        title: str,
        peers: Iterable[str],
        target: float | None = None,
        *,
        unit: str = "clips",
        fast: bool = False,
        beside: dict[str, Callable[[], Timing]] | None = None,
    ) -> Race:
        """`beside` has more contenders for the same rounds, which do not count as peers."""
        self._judge_ours("prep", self._folder / "once.out")
        contenders = {"prep": self.ours()}
        if fast:
            contenders[FAST] = self.ours("--decoding", "fast")
            self.aside[FAST] = self._loss("--decoding", "fast")
            build(write_manifest(self._folder / "fast.csv", self.rows), *self._flags, "--decoding", "fast")
            self._judge_ours(FAST, self._folder / "fast.out")
        for name, contender in (beside or {}).items():
            contenders[name], self.aside[name] = contender, "no peer"
        first = {name: self._try(name) for name in peers}
        best = min(run.seconds for name, run in first.items() if name not in self.aside)
        for name, run in first.items():
            if name not in self.aside and (run.seconds < _CLOSE * best or name.startswith("PyAV")):
                contenders[name] = self._repeated(name, run)
        runs = bench.measure(contenders)
        runs |= {name: [run] for name, run in first.items() if name not in runs}
        runs[WHOLE], self.aside[WHOLE] = runs["prep"], "as a user times it"
        for name in {"prep", FAST} & runs.keys():
            runs[name] = self._less_start_up(runs[name])
        race = Race(title, len(self.rows), unit, target, runs, self.aside)
        return bench.report(race, lambda: self.explain(CORES * race.items / race.rate("prep")))

    def ours(self, *flags: object, run: Callable[..., Timing] = build) -> Callable[[], Timing]:
        manifest, count = self._repeats
        return lambda: _per_copy(run(manifest, *self._flags, *flags), count)

    def _less_start_up(self, runs: list[Timing]) -> list[Timing]:
        """What each further copy of the rows costs, as the peers' imports are left out too."""
        count = self._repeats[1]
        if count < 2:
            return runs
        return [run._replace(seconds=(run.seconds * count - self._one_copy) / (count - 1)) for run in runs]

    @cached_property
    def _one_copy(self) -> float:
        return min(build(self._folder / "once.csv", *self._flags).seconds for _ in range(2))

    @cached_property
    def _repeats(self) -> tuple[Path, int]:
        """A manifest that takes about `seconds`, and how many copies of the rows it has."""
        manifest, count, seconds = self._folder / "ours.csv", 1, self._once
        start_up = build(write_manifest(manifest, self.rows[:1]), *self._flags).seconds
        while seconds < start_up + max(self._seconds / 3, 0.5):  # some costs come once, after a while
            count *= 3 if seconds > start_up + 0.2 else 16
            seconds = build(copies(manifest, self.rows, count), *self._flags).seconds
        count = math.ceil(count * self._seconds / (seconds - start_up))
        return copies(manifest, self.rows, count), count

    def jobs(self) -> list[PeerTask]:
        jobs = []
        for source, keys in self._keys.items():
            group = [self._samples[key] for key in keys]
            times = {
                pair for one in group for pair in zip(one["frame_indices"], one["timestamps"], strict=True)
            }
            size, wanted = (group[0]["width"], group[0]["height"]), [one["frame_indices"] for one in group]
            jobs.append(PeerTask(source, size, {str(frame): at for frame, at in sorted(times)}, wanted))
        return jobs

    @cached_property
    def _keys(self) -> dict[str, list[str]]:
        keys = defaultdict(list)
        for key, sample in self._samples.items():
            keys[sample["source"]].append(key)
        return keys

    def peer(self, name: str) -> Callable[[], Timing]:
        return self._repeated(name, self._try(name))

    def _try(self, name: str) -> Timing:
        """A first run, whose frames are judged."""
        timing = self._run(name, math.ceil(4 * CORES / len(self._keys)))
        keys = [[f"{n}_{clip}" for clip in range(len(keys))] for n, keys in enumerate(self._keys.values())]
        self._judge(name, members(self._folder / "peer"), keys)
        return timing

    def _repeated(self, name: str, first: Timing) -> Callable[[], Timing]:
        # A peer's start-up is not timed, so its runs can be shorter than ours.
        return partial(self._run, name, math.ceil(self._seconds / 3 / first.seconds))

    def _run(self, name: str, count: int) -> Timing:
        shutil.rmtree(out := self._folder / "peer", ignore_errors=True)
        out.mkdir()
        return _per_copy(run_peer(name, self.jobs() * count, out, CORES), count)

    def _judge_ours(self, name: str, dataset: Path) -> None:
        self._judge(name, members(dataset / "shards"), list(self._keys.values()))

    def _judge(self, name: str, stored: dict[str, bytes], keys: list[list[str]]) -> None:
        """A frame is wrong when it is far from the one asked for, or much nearer to a neighbour of that."""
        wrong = 0
        for job, truth, job_keys in zip(self.jobs(), self._truth, keys, strict=True):
            for key, wanted in zip(job_keys, job.samples, strict=True):
                for place, frame in enumerate(wanted):
                    if data := stored.get(f"{key}.{place:03d}.jpg", stored.get(f"{key}.jpg")):
                        pixels = _halved(Image.open(BytesIO(data))).astype(np.float32)
                        errors = {
                            n: np.mean((truth[n] - pixels) ** 2) for n in truth if abs(n - frame) <= _AROUND
                        }
                        wrong += errors[frame] > min(2 * min(errors.values()), 650)  # 650 is 20 dB
                    else:
                        wrong += 1
        if wrong:
            self.aside[name] = "; ".join(
                filter(None, [self.aside.get(name), f"{wrong} frames wrong or missing"])
            )

    @cached_property
    def _truth(self) -> list[dict[int, np.ndarray]]:
        def decode(job: PeerTask) -> dict[int, np.ndarray]:
            return {n: _halved(Image.fromarray(frame)) for n, frame in ffmpeg_frames(job, _AROUND).items()}

        with ThreadPoolExecutor(CORES) as threads:
            return list(threads.map(decode, self.jobs()))

    def _loss(self, *flags: object) -> str:
        """How far these flags move each sample's pixels, before any JPEG is made of them."""
        pixels = []
        for extra in ((), flags):
            manifest = write_manifest(self._folder / "pixels.csv", self.rows)
            build(manifest, *self._flags, "--storage", "uint8", *extra)
            stored = members(self._folder / "pixels.out/shards")
            pixels.append([np.load(BytesIO(data)) for name, data in stored.items() if ".frames" in name])
        errors = [np.mean((a.astype(np.float32) - b) ** 2) for a, b in zip(*pixels, strict=True)]
        psnr = [10 * math.log10(255**2 / error) for error in errors if error]
        if not psnr:
            return "the same pixels"
        middle = np.median(psnr)
        return f"changes {len(psnr)} of {len(errors)}: median PSNR {middle:.0f} dB, at worst {min(psnr):.0f}"

    def explain(self, seconds: float) -> str:
        """A profile of the workers' tasks, and their share of the core-seconds that one copy took."""
        recipe, tokenizer = load_pretrained(
            Selection(self._folder / "once.out").info.recipe.replace(tokenizer="english")
        )
        settings, planned, times = TaskSettings(recipe, tokenizer, "pyav", "cpu"), defaultdict(list), []
        for number, (path, caption, *span) in enumerate(self.rows):
            planned[str(path)].append(
                PlannedSample(str(path), *(span or (None, None)), [number], [caption], ["{}"])
            )

        def work() -> None:
            started = time.process_time()
            for path, samples in planned.items():
                list(run_task(MediaTask(MediaRef(path), samples), settings, lambda: None))
            times.append(time.process_time() - started)

        profile(work, 1)  # what a worker loads on the way is no part of a task
        table = profile(work)
        return (
            f"Run alone, the tasks take {np.median(times) / seconds:.0%} of the build's time. "
            f"The rest is start-up, the driver and waiting. In the tasks:\n\n{table}"
        )


def _halved(image: Image.Image) -> np.ndarray:
    """Half the size hides most of the differences between one resize or JPEG encoder and another."""
    return np.asarray(image.reduce(2))


def _per_copy(run: Timing, count: int) -> Timing:
    return run._replace(seconds=run.seconds / count)
