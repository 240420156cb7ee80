"""Five spans of each clip; one span of an hour-long file; one large video alone."""

from functools import partial
from pathlib import Path

from benchmarks.commands import build, execute, write_manifest
from benchmarks.harness import Bench
from benchmarks.peers import VIDEO_PEERS
from benchmarks.workload import CORES, Workload
from prep import VideoReader


def run(bench: Bench) -> None:
    five_spans(bench)
    long_files(bench)
    large_video(bench)


def five_spans(bench: Bench) -> None:
    rows = []
    for clip in bench.videos:
        with VideoReader(clip) as reader:
            room = float(reader.timestamps[-1]) - 2
        rows += [(clip, "a caption", room * n / 4, room * n / 4 + 2) for n in range(5) if room > 0]
    work = Workload(bench.scratch / "five", rows, bench.seconds)
    by_row = "torchcodec, exact, a decoder for each row"
    contenders = {"prep": work.ours(), by_row: work.peer("torchcodec, exact", grouped=False)}
    contenders |= {name: work.peer(name) for name in VIDEO_PEERS}
    bench.race(
        "Five 2 s spans a video", contenders, items=len(rows), unit="clips", target=3, aside=work.aside
    )


def _pattern(path: Path, size: str, seconds: int, *flags: object) -> Path:
    source = "-f", "lavfi", "-i", f"testsrc2=s={size}:r=30:d={seconds}"
    execute("ffmpeg", "-nostdin", *source, "-pix_fmt", "yuv420p", "-preset", "veryfast", *flags, path)
    return path


def long_files(bench: Bench) -> None:
    minute = _pattern(bench.scratch / "minute.mp4", "640x360", 60, "-g", 60)
    short = Workload(bench.scratch / "minute", [(minute, "a caption", 31, 36)], bench.seconds / 3)
    for kind in ("mp4", "mkv"):
        hour = bench.scratch / f"hour.{kind}"
        execute("ffmpeg", "-nostdin", "-stream_loop", 59, "-i", minute, "-c", "copy", hour)
        work = Workload(bench.scratch / kind, [(hour, "a caption", 1831, 1836)], bench.seconds / 3)
        contenders = {"prep": work.ours()} | {name: work.peer(name) for name in VIDEO_PEERS}
        title = f"5 s of a one-hour {kind.upper()}"
        bench.race(title, contenders, items=1, unit="clips", target=1, aside=work.aside)
        if kind == "mp4":
            both = {"prep, an hour": contenders["prep"], "prep, a minute": short.ours()}
            bench.race(f"{title}, to a minute's", both, items=1, unit="clips", target=0.5)


def large_video(bench: Bench) -> None:
    video = _pattern(bench.scratch / "large.mp4", "3840x2160", 40, "-g", 300, "-b:v", "40M")
    manifest = write_manifest(bench.scratch / "large.csv", [(video, "a caption")])
    contenders = {
        "prep": partial(build, manifest),
        "prep, one worker": partial(build, manifest, "--workers", 1),
    }
    bench.race(f"One 4K video, {CORES} cores to one", contenders, items=1, unit="clips")
