"""12-megapixel JPEGs, made of the clips' frames with sensor-like noise, to one-frame shards."""

import numpy as np
from PIL import Image

from benchmarks.harness import Bench
from benchmarks.workload import Workload
from prep import VideoReader


def run(bench: Bench) -> None:
    tiles, random, rows = [], np.random.default_rng(0), []
    for clip in bench.videos:
        with VideoReader(clip, size=1000) as reader:
            tiles.append(reader[len(reader) // 2].numpy())
    for number in range(12):
        grid = np.stack([tiles[n] for n in random.integers(len(tiles), size=12)]).reshape(3, 4, 1000, 1000, 3)
        pixels = grid.swapaxes(1, 2).reshape(3000, 4000, 3) + random.normal(0, 3, (3000, 4000, 1))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            path := bench.scratch / f"{number}.jpg", quality=90
        )
        rows.append((path, "a caption"))
    bench.note("A still's size", f"{path.stat().st_size / 1e6:.1f} MB")
    work, plain, draft = (
        Workload(bench.scratch / "work", rows, bench.seconds),
        "Pillow + torchvision",
        "Pillow's draft + torchvision",
    )
    contenders = {"prep": work.ours()} | {name: work.peer(name, check=False) for name in (plain, draft)}
    aside = {draft: "reduced-size decoding, as ours"}
    bench.race("12-megapixel stills", contenders, items=len(rows), unit="images", target=3, aside=aside)
