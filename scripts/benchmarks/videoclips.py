"""`VideoClips.get_clip` against torchvision's, for 8 frames at 4 fps."""

import random

from torchvision.datasets.video_utils import VideoClips

import prep
from benchmarks.harness import Bench


def run(bench: Bench) -> None:
    paths = list(map(str, bench.videos))
    ours, theirs = (kind(paths, 8, 1, 4) for kind in (prep.VideoClips, VideoClips))
    shared = [
        (video, clip)
        for video in range(len(paths))
        for clip in range(min(len(ours.clips[video]), len(theirs.clips[video])))
    ]
    chosen = random.Random(0).sample(shared, min(len(shared), 60))

    def read(clips: VideoClips) -> None:
        for video, clip in chosen:
            assert len(clips.get_clip([0, *clips.cumulative_sizes][video] + clip)[0]) == 8

    contenders = {"prep": lambda: read(ours), "torchvision": lambda: read(theirs)}
    bench.race("VideoClips", contenders, items=len(chosen), unit="clips", target=1.5)
