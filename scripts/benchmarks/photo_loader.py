"""An epoch of float32 batches of photos, each with a random resized crop and a flip, with two workers each.

FFCV takes part when it is installed in `peers/ffcv` of this environment. It builds against the system's
OpenCV and libturbojpeg, so the benchmark cannot install it.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torchvision.transforms import v2

import prep
from benchmarks.commands import build, copies, execute
from benchmarks.harness import Bench, Timing
from benchmarks.loader import BATCH, SCRIPT, SPDL, WORKERS, Work, script, spdl
from benchmarks.stills import web_photos

PHOTOS, SCALE = 8192, (0.08, 1.0)  # torchvision's default, which FFCV shares
_FFCV = Path(sys.prefix, "peers/ffcv/bin/python")


def run(bench: Bench) -> None:
    rows = web_photos(bench)[:16]
    manifest = copies(bench.scratch / "photos.csv", rows, PHOTOS // len(rows))
    build(manifest, "--size", 256, "--resize", "keep", "--shard-size", 512)
    out, threads = manifest.with_suffix(".out"), torch.get_num_threads()
    torch.set_num_threads(1)
    work = Work(("jpg",), v2.Compose([v2.RandomResizedCrop(224, SCALE), v2.RandomHorizontalFlip()]))
    ours = prep.Loader(out, BATCH, num_workers=WORKERS, crop=224, scale=SCALE, flip=True)
    contenders: dict[str, Callable[[], object]] = {
        "prep": lambda: sum(len(batch["keys"]) for batch in ours),
        SCRIPT: script(out, work),
        SPDL: spdl(out, work),
    }
    assert [contenders[name]() for name in (SCRIPT, SPDL, "prep")] == [PHOTOS] * 3
    if _FFCV.exists():
        command = _FFCV, "-m", "benchmarks.ffcv_epoch", out, BATCH, WORKERS
        contenders["FFCV"] = lambda: Timing(float(execute(*command).output.split()[-1]))
    bench.race("Loading photos with a random resized crop", contenders, items=PHOTOS, unit="photos")
    torch.set_num_threads(threads)
