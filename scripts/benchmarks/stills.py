"""JPEGs made of the clips' frames, to one-frame shards: from a camera, from the web, and tiny ones."""

import statistics
import time
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.commands import build_cpu_time
from benchmarks.harness import Bench, Timing
from benchmarks.peers import DRAFT, FIT, SIZE, STILL_PEERS
from benchmarks.workload import Workload
from prep import VideoReader

_TINY_TARGET = 1.3  # times the CPU time of the bare work


def _tiles(bench: Bench) -> list[np.ndarray]:
    tiles = []
    for clip in bench.videos:
        with VideoReader(clip, size=1000) as reader:
            tiles.append(reader[len(reader) // 2].numpy())
    return tiles


def web_photos(bench: Bench) -> list[tuple[Path, str]]:
    return _small(bench.scratch, _tiles(bench), (640, 480))


def run(bench: Bench) -> None:
    large(bench, tiles := _tiles(bench))
    web = Workload(bench.scratch / "web", _small(bench.scratch, tiles, (640, 480)), bench.seconds / 2)
    web.aside[DRAFT] = "decodes at half the size, as --decoding fast does"
    web.race(bench, "Building 640x480 photos", STILL_PEERS, 1.1, unit="images", fast=True)
    for size in ((SIZE, SIZE), (320, 240)):
        tiny(bench, tiles, size)


def large(bench: Bench, tiles: list[np.ndarray]) -> None:
    """With noise like a sensor's, which is most of what such a file holds."""
    random, rows = np.random.default_rng(0), []
    noise = random.normal(0, 3, (3000, 4000, 1)).astype(np.int16)
    for number in range(12):
        grid = np.stack([tiles[n] for n in random.integers(len(tiles), size=12)]).reshape(3, 4, 1000, 1000, 3)
        pixels = (grid.swapaxes(1, 2).reshape(3000, 4000, 3) + noise).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(path := bench.scratch / f"{number}.jpg", quality=90)
        rows.append((path, "a caption"))
    title = f"Building 12-megapixel photos of {path.stat().st_size / 1e6:.1f} MB"
    Workload(bench.scratch / "large", rows, bench.seconds).race(bench, title, STILL_PEERS, unit="images")


def _small(folder: Path, tiles: list[np.ndarray], size: tuple[int, int]) -> list[tuple[Path, str]]:
    rows = [(folder / f"{size[0]}-{n}.jpg", "a man walks his dog in the park") for n in range(len(tiles))]
    for tile, (path, _) in zip(tiles, rows, strict=True):
        Image.fromarray(tile).resize(size).save(path, quality=85)
    return rows


def tiny(bench: Bench, tiles: list[np.ndarray], size: tuple[int, int]) -> None:
    """The CPU time of a whole build, to that of Pillow turning the same bytes into JPEGs in memory."""
    rows = _small(bench.scratch, tiles, size)
    work = Workload(bench.scratch / f"tiny-{size[0]}", rows, bench.seconds)
    files = [path.read_bytes() for path, _ in rows]

    def bare() -> Timing:
        started = time.process_time()
        for data in 20 * files:
            image = Image.open(BytesIO(data))
            (image if size == (SIZE, SIZE) else FIT(image)).save(BytesIO(), "JPEG", quality=90)
        return Timing((time.process_time() - started) / 20)

    name = "decoding and encoding" if size == (SIZE, SIZE) else "decoding, resizing and encoding"
    runs = bench.measure({"prep, all processes": work.ours(run=build_cpu_time), name: bare})
    title = "Tiny photos, {}x{}, by CPU time".format(*size)
    ours, theirs = (statistics.median(run.seconds for run in runs[one]) for one in runs)
    bench.note(f"{title}, over that of {name} (target {_TINY_TARGET})", f"{ours / theirs:.2f} times")
