"""Precision and recall of near copies, on real clips re-encoded, cropped, trimmed and watermarked."""

import subprocess
from contextlib import closing
from pathlib import Path

import av
import numpy as np

import prep
from benchmarks import commands
from benchmarks.harness import Bench
from prep.curate.copies import MEASURED_COSINES
from prep.curate.duplicates import MAX_DISTANCE, Looks
from prep.curate.table import SampleTable
from prep.dataset.reader import DatasetReader

_SECONDS = 6  # of each clip, at most
_MARK = "drawbox=iw*.55:ih*.06:iw*.4:ih*.14:white@0.7:fill,drawbox=0:ih*.8:iw:ih*.12:black@0.6:fill"
_CROP = "crop=iw*.8:ih*.8:iw*.14:ih*.06"
_TRIM = "trim={first}:{last},setpts=PTS-STARTPTS"
# FFmpeg's filters and x264's CRF. The first is the original of all the others.
EDITS = {
    "original": ("null", 20),
    "re-encoded": ("scale=iw/2:ih/2,fps=15", 34),
    "cropped": (_CROP, 26),
    "trimmed": (_TRIM, 26),
    "watermarked": (_MARK, 26),
    "all four": (f"{_TRIM},{_CROP},{_MARK},scale=iw*.7:ih*.7", 32),
}


def length(video: Path) -> float:
    with av.open(video) as container:
        return min((container.duration or 0) / av.time_base, _SECONDS)


def write_copies(video: Path, folder: Path) -> list[Path]:
    seconds = length(video)
    files = [folder / f"{video.stem} {edit}.mp4" for edit in EDITS]
    command = ["ffmpeg", "-v", "error", "-t", seconds, "-i", video]
    graph = f"scale=480:480:force_original_aspect_ratio=increase,split={len(EDITS)}"
    graph += "".join(f"[in{n}]" for n in range(len(EDITS)))
    for n, (filters, crf) in enumerate(EDITS.values()):
        edited = filters.format(first=0.2 * seconds, last=0.9 * seconds)
        graph += f";[in{n}]{edited},crop=trunc(iw/2)*2:trunc(ih/2)*2,format=yuv420p[out{n}]"
        command += ["-map", f"[out{n}]", "-crf", crf, "-preset", "superfast", files[n]]
    subprocess.run([*map(str, command), "-filter_complex", graph], check=True, stdin=subprocess.DEVNULL)
    return files


def build(bench: Bench) -> Path:
    rows: list[tuple] = [(file, "a") for video in bench.videos for file in write_copies(video, bench.scratch)]
    for video in bench.videos:
        rows += [(video, "a half", at * length(video), (at + 0.5) * length(video)) for at in (0, 0.5)]
    commands.build(manifest := commands.write_manifest(bench.scratch / "copies.csv", rows))
    return manifest.with_suffix(".out")


def describe(matched: np.ndarray) -> str:
    """`matched` says for each two samples whether they count as copies.

    The edits of each clip come first. The two halves of each follow: they share a scene and no frame.
    """
    count = len(matched) // (len(EDITS) + 2) * len(EDITS)
    halves, matched = np.diagonal(matched, 1)[count::2].mean(), matched[:count, :count]
    clips = np.arange(len(matched)) // len(EDITS)
    pairs, same = np.triu(np.ones_like(matched), 1), clips[:, None] == clips
    originals = np.arange(0, len(matched), len(EDITS))
    recalls = (f"{edit} {matched[originals, originals + n].mean():.0%}" for n, edit in enumerate(EDITS) if n)
    false = (matched & pairs & ~same).sum()
    precision = 1 - false / max((matched & pairs).sum(), 1)
    return (
        f"{', '.join(recalls)}; precision {precision:.1%} ({false} of {(pairs & ~same).sum():,} other pairs);"
        f" halves {halves:.0%}"
    )


def measure(bench: Bench, out: Path) -> None:
    with closing(SampleTable(DatasetReader(out))) as table:
        digits, brightness, duration = table.arrow(["phash", "brightness", "duration"]).to_pydict().values()
    hashes = np.frombuffer(bytes.fromhex("".join(digits)), np.uint64).reshape(-1, 4)
    looks, shape = Looks(hashes, np.array(brightness), np.array(duration)), (len(hashes), len(hashes))
    a, b = np.indices(shape).reshape(2, -1)
    edited = np.maximum(a, b) < len(bench.videos) * len(EDITS)
    others = (edited & (a // len(EDITS) != b // len(EDITS))).reshape(shape)
    distances, by_hash = looks.distance(a, b).reshape(shape), looks.match(a, b).reshape(shape)
    bench.note(f"Hashes at {MAX_DISTANCE} bits, with brightness and duration", describe(by_hash))
    for bits in (20, 30, 40, 50, 60, 80):
        bench.note(f"Hashes alone at {bits} bits", describe(distances <= bits))
    bench.note("The nearest hashes of different clips", f"{distances[others].min()} bits")

    for model, chosen in MEASURED_COSINES.items():
        (data := prep.open(out)).embed(model, precision="bfloat16")
        cosines = data.embeddings(model) @ data.embeddings(model).T
        bench.note(f"{model}, the nearest of different clips", f"{cosines[others].max():.3f}")
        for cosine in sorted({0.8, 0.85, 0.9, 0.93, 0.95, 0.97, chosen}):
            bench.note(
                f"{model} at {cosine}{' (auto)' * (cosine == chosen)}",
                describe(by_hash | (cosines >= cosine)),
            )


def run(bench: Bench) -> None:
    measure(bench, build(bench))
