"""Decoding the needed packets and nothing else: from memory, with decoders that are open already."""

import time
from collections.abc import Callable
from multiprocessing import get_context

import av

from benchmarks.harness import Timing
from benchmarks.peers import PeerTask
from prep.video.decode.plan import plan
from prep.video.index.scan import demux
from prep.video.media_file import MediaFile
from prep.video.video import OpenVideo

_loaded: list[tuple[av.VideoStream, list[list[av.Packet]]]] = []


def _load(job: PeerTask) -> tuple[av.VideoStream, list[list[av.Packet]]]:
    with OpenVideo(MediaFile(job.path)) as video:
        runs = plan(video.index(), job.frames)
    container = av.open(job.path, metadata_errors="replace")
    stream = container.streams.best("video")
    stream.thread_count = 1
    packets = list(demux(stream))
    return stream, [[packets[number] for number in run.packets] for run in runs]


def _decode(number: int) -> None:
    stream, runs = _loaded[number]
    for packets in runs:
        stream.codec_context.flush_buffers()
        for packet in [*packets, None]:
            stream.codec_context.decode(packet)


def floor(jobs: list[PeerTask], workers: int, count: int) -> Callable[[], Timing]:
    _loaded[:] = map(_load, jobs)
    longest_first = sorted(range(len(jobs)), key=lambda n: -sum(p.size for run in _loaded[n][1] for p in run))

    def timed() -> Timing:
        with get_context("fork").Pool(workers) as pool:
            started = time.perf_counter()
            pool.map(_decode, longest_first * count, chunksize=1)
            return Timing((time.perf_counter() - started) / count)

    return timed
