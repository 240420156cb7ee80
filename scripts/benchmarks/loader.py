"""An epoch of normalized float32 batches from JPEG shards, with two workers each."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import torch
import webdataset
from PIL import Image
from torchvision.transforms import v2

import prep
from benchmarks.commands import build, write_manifest
from benchmarks.harness import Bench
from benchmarks.workload import members
from prep.recipe import CLIP_MEAN, CLIP_STD

BATCH, WORKERS, SAMPLES = 32, 2, 2048
FLOOR = "decoding the JPEGs from memory"
_STEPS = v2.Compose(
    [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(CLIP_MEAN, CLIP_STD, True)]
)


def _decode(sample: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    frames = [_STEPS(Image.open(BytesIO(sample[f"{number:03d}.jpg"]))) for number in range(8)]
    return torch.stack(frames), torch.from_numpy(np.load(BytesIO(sample["tokens.npy"]))[0])


def make_dataset(bench: Bench) -> Path:
    rows = [(bench.videos[n % len(bench.videos)], "a caption", n / 1e4) for n in range(SAMPLES)]
    build(write_manifest(bench.scratch / "loader.csv", rows), "--shard-size", 128, "--shuffle", 0)
    return bench.scratch / "loader.out"


def peer_loader(out: Path, workers: int, **options: Any) -> torch.utils.data.DataLoader:
    shards = webdataset.WebDataset(sorted(map(str, out.glob("shards/*.tar"))), shardshuffle=16)
    dataset = shards.shuffle(200).map(_decode)
    return torch.utils.data.DataLoader(
        dataset, BATCH, num_workers=workers, persistent_workers=True, **options
    )


def _decode_alone(out: Path) -> Callable[[], object]:
    jpegs = [data for name, data in members(out / "shards").items() if name.endswith(".jpg")]

    def share(first: int) -> None:
        buffer = np.empty((224, 224, 3), np.uint8)
        for jpeg in jpegs[first::WORKERS]:
            simplejpeg.decode_jpeg(jpeg, buffer=buffer)

    return lambda: list(ThreadPoolExecutor(WORKERS).map(share, range(WORKERS)))


def run(bench: Bench) -> None:
    out = make_dataset(bench)
    ours, theirs = prep.Loader(out, batch_size=BATCH, num_workers=WORKERS), peer_loader(out, WORKERS)
    contenders = {
        "prep": lambda: sum(len(batch["pixel_values"]) for batch in ours),
        "webdataset + Pillow + torchvision": lambda: sum(len(pixels) for pixels, _ in theirs),
    }
    # The peer forks first, or its workers would share our buffers and split their huge pages.
    assert [epoch() for epoch in reversed(contenders.values())] == [SAMPLES] * 2
    contenders[FLOOR] = _decode_alone(out)
    bench.race("Loader", contenders, items=SAMPLES, unit="clips", target=9, aside={FLOOR: "the floor"})
