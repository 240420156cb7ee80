"""Normalized batches of 8 random frames with a random resized crop, from stored clips and with torchcodec."""

import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torchcodec.decoders import VideoDecoder
from torchvision.transforms import v2

import prep
from benchmarks.commands import build, write_manifest
from benchmarks.harness import Bench, Race, Timing
from benchmarks.loader import WORKERS, normalize_into

FRAMES, CROP, SCALE = 8, 224, (0.5, 1.0)
RECIPE = prep.Recipe.load("clips")
_AUGMENT = v2.RandomResizedCrop(CROP, SCALE)
_SIDES = ":".join(f"'2*round({RECIPE.size}*max({aspect},1)/2)'" for aspect in ("dar", "1/dar"))


def small_clip(video: Path, out: Path) -> Path:
    """The rate and size of our clips. All else is FFmpeg's default."""
    filters = f"fps={RECIPE.store_fps},scale={_SIDES},setsar=1,format=yuv420p"
    subprocess.run(["ffmpeg", "-nostdin", "-v", "error", "-i", video, "-an", "-vf", filters, out], check=True)
    return out


def torchcodec_epochs(files: list[Path], epochs: int) -> Callable[[], object]:
    """As torchcodec's guide advises: a decoder of one thread in each of ours, and no scan of the file.

    The decoder's own transforms have no random resized crop, so torchvision makes it, on bytes.
    """
    batch = torch.empty(len(files), FRAMES, 3, CROP, CROP)

    def load(slot: int) -> None:
        try:
            frames = _random_frames(VideoDecoder(files[slot], seek_mode="approximate"))
        except (RuntimeError, ValueError):  # Some headers give a wrong count of frames, or none.
            frames = _random_frames(VideoDecoder(files[slot]))
        normalize_into(batch[slot], _AUGMENT(frames))

    def run() -> None:
        with ThreadPoolExecutor(WORKERS) as threads:
            list(threads.map(load, [*range(len(files))] * epochs))

    return run


def _random_frames(decoder: VideoDecoder) -> torch.Tensor:
    places = (torch.arange(FRAMES) + torch.rand(FRAMES)) * len(decoder) / FRAMES
    return decoder.get_frames_at(places.long().clamp(max=len(decoder) - 1).tolist()).data


def our_epochs(out: Path, batch_size: int, epochs: int) -> Callable[[], object]:
    loader = prep.Loader(out, batch_size, num_workers=WORKERS, frames=FRAMES, crop=CROP, scale=SCALE)

    def run() -> None:
        for epoch in range(epochs):
            loader.set_epoch(epoch)
            for _ in loader:
                pass

    return run


def run(bench: Bench) -> None:
    threads, videos = torch.get_num_threads(), bench.videos
    torch.set_num_threads(1)
    build(
        write_manifest(bench.scratch / "clips.csv", [(video, "a caption") for video in videos]),
        "--config",
        "clips",
    )
    names = [bench.scratch / f"{number}.mp4" for number in range(len(videos))]
    with ThreadPoolExecutor(WORKERS) as each:
        small = list(each.map(small_clip, videos, names))
    # The faster contenders repeat their epoch, and each one's time is given for one epoch.
    source, resized = "torchcodec on the source files", "torchcodec on small clips"
    epochs = {"prep": 12, source: 1, resized: 4}
    contenders = {
        "prep": our_epochs(bench.scratch / "clips.out", len(videos), epochs["prep"]),
        source: torchcodec_epochs(videos, epochs[source]),
        resized: torchcodec_epochs(small, epochs[resized]),
    }
    our_epochs(bench.scratch / "clips.out", len(videos), 1)()
    torchcodec_epochs(small, 1)()
    runs = {
        name: [Timing(run.seconds / epochs[name]) for run in timings]
        for name, timings in bench.measure(contenders).items()
    }
    for peer, target in [(source, 12), (resized, 2.5)]:
        compared = {name: runs[name] for name in ("prep", peer)}
        bench.report(Race(f"Stored clips, to {peer}", len(videos), "clips", target, compared))
    torch.set_num_threads(threads)
