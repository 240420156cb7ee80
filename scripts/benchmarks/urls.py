"""Image URLs on a loopback server to shards of 224 px centre crops at JPEG quality 90, against img2dataset.

Both run as whole commands with as many requests at once. Each one's start-up is measured, and taken off.
"""

import math
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.commands import build, execute, write_manifest
from benchmarks.harness import Bench, Timing
from benchmarks.peers import SIZE
from benchmarks.workload import CORES, FAST, Workload, members
from prep import VideoReader

_PEER = "img2dataset==1.47.0"
_ENVIRONMENT = Path(sys.prefix, "peers/img2dataset")  # its pins conflict with ours
_PER_CORE_SECOND = 250  # about as many images as are done


def run(bench: Bench) -> None:
    if not (_ENVIRONMENT / "bin/img2dataset").exists():
        execute(sys.executable, "-m", "venv", _ENVIRONMENT)
        execute(_ENVIRONMENT / "bin/pip", "install", _PEER)
    (folder := bench.scratch / "images").mkdir()
    for number, clip in enumerate(bench.videos[:16]):
        with VideoReader(clip, size=640) as reader:
            frame = Image.fromarray(reader[len(reader) // 2].numpy())
        frame.crop((0, 80, 640, 560)).save(folder / f"{number}.jpg", quality=85)
    for delay, threads in ((0, 4), (0.1, 64)):
        with _server(folder, delay) as url:
            _race(bench, sorted(folder.iterdir()), url, delay, threads)


def _race(bench: Bench, files: list[Path], url: str, delay: float, threads: int) -> None:
    """`threads` is img2dataset's count for each of its processes."""
    copies = math.ceil(bench.seconds * CORES * _PER_CORE_SECOND / len(files))
    rows = [(f"{url}/{file.name}?{n}", "a man walks his dog") for n in range(copies) for file in files]
    (lists := bench.scratch / "lists").mkdir(exist_ok=True)  # beside the images, prep would find them on disk
    few = write_manifest(lists / "few.csv", rows[: len(files)])
    many = write_manifest(lists / "many.csv", rows)
    flags = "--download", "--connections", max(CORES * threads, 16)
    commands: dict[str, Callable[[Path], Timing]] = {
        "prep": lambda manifest: build(manifest, *flags),
        FAST: lambda manifest: build(manifest, *flags, "--decoding", "fast"),
        "img2dataset": partial(_img2dataset, threads=threads),
    }
    contenders = {name: _less_start_up(command, few, many) for name, command in commands.items()}
    _require_same_pictures(few.with_suffix(".out") / "shards", few.with_suffix(".peer"))

    def explain() -> str:
        local = Workload(bench.scratch / f"local-{delay}", [(file, "a caption") for file in files], 0)
        return local.explain(CORES * len(files) / bench.races[-1].rate("prep"))

    bench.race(
        "640x480 image URLs, " + (f"answered after {1000 * delay:.0f} ms" if delay else "answered at once"),
        contenders,
        items=len(rows) - len(files),
        unit="images",
        target=2,
        aside={FAST: "other pixels"},
        explain=explain,
    )


def _less_start_up(command: Callable[[Path], Timing], few: Path, many: Path) -> Callable[[], Timing]:
    start_up = min(command(few).seconds for _ in range(2))

    def contender() -> Timing:
        timing = command(many)
        return timing._replace(seconds=timing.seconds - start_up)

    return contender


def _img2dataset(manifest: Path, threads: int) -> Timing:
    """Without its hash and EXIF. `area` is its only resize that filters out aliasing, as ours does."""
    shutil.rmtree(out := manifest.with_suffix(".peer"), ignore_errors=True)
    count = len(manifest.read_text().splitlines()) - 1
    # It imports wandb even when that is off. An empty module can report to nobody, and starts sooner.
    (stand_ins := manifest.with_name("stand-ins")).mkdir(exist_ok=True)
    (stand_ins / "wandb.py").touch()
    options = {
        "url_list": manifest,
        "input_format": "csv",
        "url_col": "video",
        "caption_col": "caption",
        "output_folder": out,
        "output_format": "webdataset",
        "number_sample_per_shard": math.ceil(count / CORES),
        "processes_count": CORES,
        "thread_count": threads,
        "image_size": SIZE,
        "resize_mode": "center_crop",
        "downscale_interpolation": "area",
        "encode_quality": 90,
        "compute_hash": None,
        "extract_exif": False,
        "enable_wandb": False,
    }
    environment = f"PYTHONPATH={stand_ins}", "NO_ALBUMENTATIONS_UPDATE=1", "no_proxy=*", "OMP_NUM_THREADS=1"
    flags = (f"--{name}={value}" for name, value in options.items())
    finished = execute("env", *environment, _ENVIRONMENT / "bin/img2dataset", *flags)
    assert len(_pictures(out)) == count, finished.output
    return Timing(finished.seconds, max(finished.own_mb, finished.child_mb))


def _pictures(folder: Path) -> list[bytes]:
    return [data for name, data in sorted(members(folder).items()) if name.endswith(".jpg")]


def _require_same_pictures(*folders: Path) -> None:
    for pair in zip(*map(_pictures, folders), strict=True):
        ours, theirs = (np.asarray(Image.open(BytesIO(data)).reduce(2), np.float32) for data in pair)
        assert np.mean((ours - theirs) ** 2) < 200  # 25 dB


@contextmanager
def _server(folder: Path, delay: float) -> Iterator[str]:
    command = sys.executable, "-m", "benchmarks.image_server", str(folder), str(delay)
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()
