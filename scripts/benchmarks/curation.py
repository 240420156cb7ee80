"""What the per-sample measures add to a build, and how finding copies grows."""

import time
from timeit import timeit

import numpy as np

from benchmarks.harness import Bench
from prep import Recipe
from prep.curate.duplicates import Looks, find_copies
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

    random = np.random.default_rng(0)
    for count in (100_000, 1_000_000):
        hashes, planted = random.integers(256, size=(count, 32), dtype=np.uint8), count // 10
        hashes[-planted:] = hashes[:planted] ^ np.packbits(random.random((planted, 256)) < 0.06, axis=1)
        started = time.perf_counter()
        found = find_copies(Looks(hashes.view(np.uint64), np.zeros(count), np.ones(count)))
        seconds, recall = time.perf_counter() - started, np.mean(found[-planted:] == np.arange(planted))
        false = np.sum(found[:-planted] != np.arange(count - planted))
        bench.note(f"Copies among {count:,} hashes", f"{seconds:.1f} s, {recall:.2%} found, {false} false")
