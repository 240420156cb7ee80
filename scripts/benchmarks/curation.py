"""What the per-sample measures add to a build, and how finding copies grows."""

import time
import tracemalloc
from timeit import timeit

import numpy as np

from benchmarks.harness import Bench
from prep import Recipe
from prep.copies.duplicates import Looks, candidates, groups
from prep.pixels.measure import measure
from prep.values import Span
from prep.video.extract import extract_clips


def run(bench: Bench) -> None:
    for sampling in ("uniform", "keyframes"):
        recipe, decoding, measuring = Recipe(sampling=sampling), 0.0, 0.0
        for video in bench.videos * bench.rounds:
            started = time.perf_counter()
            [(_, clip)] = extract_clips(video, [Span(None, None)], recipe)
            decoding += time.perf_counter() - started
            measuring += timeit(lambda clip=clip: measure(clip.pixels), number=1)
        bench.note(f"Measures, {sampling} (target 3%)", f"{measuring / decoding:.1%} of the decoding time")

    for count in (100_000, 1_000_000):
        search(bench, count)


def search(bench: Bench, count: int) -> None:
    """A tenth of the samples are copies. Comparing pixels takes the same for each: see `copies`."""
    random, planted = np.random.default_rng(0), count // 10
    hashes = random.integers(256, size=(count, 32), dtype=np.uint8)
    hashes[-planted:] = hashes[:planted] ^ np.packbits(random.random((planted, 256)) < 0.06, axis=1)
    hashes[planted : 2 * planted] = hashes[planted]
    started, labels = time.process_time(), np.arange(count)
    for group in groups(Looks(hashes.view(np.uint64), np.zeros(count))):
        labels[group] = group[0]
    found = np.mean(labels[-planted:] == labels[:planted])
    bench.note(
        f"Groups among {count:,} hashes, a tenth of them equal",
        f"{time.process_time() - started:.1f} s of CPU, {found:.2%} found,"
        f" {np.mean(np.bincount(labels)[labels[2 * planted : -planted]] > 1):.2%} of the others are read",
    )

    sketches = (random.standard_normal((count, 2, 64), np.float32) * 0.02).astype(np.float16)
    sketches[-planted:] = sketches[:planted] + random.normal(0, 0.002, (planted, 2, 64))
    tracemalloc.start()
    started, near = time.process_time(), candidates(sketches, np.zeros(count))
    found = np.mean(near[-planted:, 0] == np.arange(planted))
    bench.note(
        f"Candidates in one group of {count:,}",
        f"{time.process_time() - started:.1f} s of CPU, {found:.2%} found,"
        f" {(sketches.nbytes + tracemalloc.get_traced_memory()[1]) / 1e6:.0f} MB",
    )
    tracemalloc.stop()
