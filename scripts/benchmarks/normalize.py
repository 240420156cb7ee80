"""`Normalize` against torchvision v2 on a CPU: 256 frames of 224 px to float32, allocation included."""

from collections.abc import Callable
from statistics import median
from timeit import repeat

import numpy as np
import torch
from torchvision.transforms import v2

import prep
from benchmarks.harness import Bench
from prep.recipe import CLIP_MEAN, CLIP_STD

FRAMES = 256


def torchvision_normalize(inplace: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    """THWC uint8 to contiguous TCHW float32. Changing the layout first, on bytes, is its fastest order."""
    steps = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(CLIP_MEAN, CLIP_STD, inplace)])
    return lambda frames: steps(frames.permute(0, 3, 1, 2).contiguous())


def run(bench: Bench) -> None:
    frames = torch.randint(256, (FRAMES, 224, 224, 3), dtype=torch.uint8)
    normalize, usual, inplace = prep.Normalize(), torchvision_normalize(False), torchvision_normalize(True)
    torch.testing.assert_close(result := normalize(frames), inplace(frames))
    peers = {"torchvision v2": lambda: usual(frames), "torchvision v2, in place": lambda: inplace(frames)}
    cases = {
        "Normalize, in a loop": lambda: normalize(frames),
        # A new module has no freed result to reuse, like one whose results are all kept.
        "Normalize, into fresh memory": lambda: prep.Normalize()(frames),
    }
    for (title, ours), target in zip(cases.items(), (15, 8), strict=True):
        contenders = {"prep": ours, **peers}
        bench.race(title, contenders, items=FRAMES, unit="frames", target=target, rounds=5 * bench.rounds)
    floors = {
        "an existing": result.zero_,
        "a new": lambda: torch.from_numpy(np.empty(result.shape, "f4")).zero_(),
    }
    for kind, zero in floors.items():
        bench.note(f"Only zeroing {kind} result", f"{FRAMES / median(repeat(zero, number=1)):,.0f} frames/s")
