"""Five spans of each clip; one span of an hour-long file."""

from pathlib import Path

from benchmarks.commands import execute
from benchmarks.harness import Bench
from benchmarks.peers import VIDEO_PEERS
from benchmarks.workload import Workload
from prep import VideoReader


def run(bench: Bench) -> None:
    five_spans(bench)
    long_files(bench)


def five_spans(bench: Bench) -> None:
    rows = []
    for clip in bench.videos:
        with VideoReader(clip) as reader:
            room = float(reader.timestamps[-1]) - 2
        rows += [(clip, "a caption", room * n / 4, room * n / 4 + 2) for n in range(5) if room > 0]
    work = Workload(bench.scratch / "five", rows, bench.seconds)
    work.race(bench, "Five 2 s spans a video", VIDEO_PEERS, 1.4)


def pattern(path: Path, size: str, seconds: int, *flags: object) -> Path:
    source = "-f", "lavfi", "-i", f"testsrc2=s={size}:r=30:d={seconds}"
    execute("ffmpeg", "-nostdin", *source, "-pix_fmt", "yuv420p", "-preset", "veryfast", *flags, path)
    return path


def long_files(bench: Bench) -> None:
    minute = pattern(bench.scratch / "minute.mp4", "640x360", 60, "-g", 60)
    for kind in ("mp4", "mkv"):
        hour = bench.scratch / f"hour.{kind}"
        execute("ffmpeg", "-nostdin", "-stream_loop", 59, "-i", minute, "-c", "copy", hour)
        work = Workload(bench.scratch / kind, [(hour, "a caption", 1831, 1836)], bench.seconds)
        work.race(bench, f"5 s of a one-hour {kind.upper()}", VIDEO_PEERS, 1)
