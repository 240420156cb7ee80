"""Building stored clips against the FFmpeg command, and what the encoding costs in size and in quality."""

import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import simplejpeg
import torch
import transformers

import prep
from benchmarks.commands import build, copies, write_manifest
from benchmarks.harness import Bench
from benchmarks.quality import MODEL
from benchmarks.workload import CORES
from prep.dataset.payloads.mp4 import X264
from prep.dataset.reader import Selection

RECIPE = prep.Recipe.load("clips")
_SIDE = RECIPE.size
_SCALE = f"scale='2*round({_SIDE}*max(dar,1)/2)':'2*round({_SIDE}*max(1/dar,1)/2)'"


def _ffmpeg(threads: int, video: Path) -> None:
    """The same rate, size and encoder settings as ours. It writes no shard, and maps no tones."""
    settings = [word for name, value in X264.items() for word in (f"-{name}", value)]
    with tempfile.NamedTemporaryFile(suffix=".mp4") as out:
        command = ["ffmpeg", "-nostdin", "-v", "error", "-y", "-threads", threads, "-filter_threads", threads]
        command += ["-i", video, "-an", "-vf", f"fps={RECIPE.store_fps},{_SCALE},format=yuv420p"]
        command += ["-c:v", "libx264", "-threads", threads, "-crf", RECIPE.mp4_crf, *settings, out.name]
        subprocess.run(list(map(str, command)), check=True)


def run(bench: Bench) -> None:
    rows = [(video, "a caption") for video in bench.videos]
    count = max(round(bench.seconds * CORES / 12), 1)
    videos = sorted(bench.videos * count, key=lambda video: -video.stat().st_size)
    with ThreadPoolExecutor(CORES) as each_core:
        contenders = {
            "prep": partial(build, copies(bench.scratch / "many.csv", rows, count), "--config", "clips"),
            "FFmpeg, a command for each core": lambda: list(each_core.map(partial(_ffmpeg, 1), videos)),
            "FFmpeg, threads for each command": lambda: list(map(partial(_ffmpeg, CORES), videos)),
        }
        bench.race("Building stored clips", contenders, items=len(videos), unit="clips", target=1.2)
    build(write_manifest(bench.scratch / "once.csv", rows), "--config", "clips")
    _cost(bench, Selection(bench.scratch / "once.out"))


@torch.inference_mode()
def _cost(bench: Bench, reader: Selection) -> None:
    model, processor = transformers.XCLIPModel.from_pretrained(MODEL), prep.Processor.from_pretrained(MODEL)
    clip_bytes, jpeg_bytes, decibels, cosines = 0, 0, [], []
    for sample in map(reader.sample, range(len(reader))):
        about, stored = sample.description(), reader.payload.decode(sample)
        with prep.VideoReader(about["source"], size=stored.shape[1:3]) as video:
            exact = video.read_frames(about["frame_indices"]).numpy()
        clip_bytes += len(sample.member("mp4"))
        jpeg_bytes += sum(len(simplejpeg.encode_jpeg(frame, 90, colorsubsampling="420")) for frame in exact)
        decibels.append(10 * np.log10(255**2 / np.mean((stored.astype(np.float32) - exact) ** 2)))
        embeddings = model(**processor("a video", videos=[stored, exact])).video_embeds
        cosines.append(float(torch.cosine_similarity(*embeddings, dim=0)))
    size = f"{clip_bytes / len(reader) / 1000:.0f} kB, 1/{jpeg_bytes / clip_bytes:.1f} of its frames as JPEG"
    bench.note("A stored clip", f"{size} (target 1/5)")
    bench.note(
        "RGB PSNR to the unencoded frames", f"median {np.median(decibels):.1f} dB, least {min(decibels):.1f}"
    )
    bench.note("X-CLIP's cosine to them", f"mean {np.mean(cosines):.3f}, least {min(cosines):.3f}")
