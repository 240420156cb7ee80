"""What a careful user would write with other libraries.

One single-threaded process a core resizes, encodes with Pillow and writes with webdataset. Peers are handed
the numbers and times of their frames, tokenize nothing, and are timed with their imports left out.
"""

import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from io import BytesIO
from multiprocessing import get_context
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import torch
import webdataset
from PIL import Image
from torchcodec import transforms
from torchcodec.decoders import VideoDecoder
from torchvision.io import decode_image
from torchvision.transforms import v2

from benchmarks.harness import Timing

SIZE = 224
FIT = v2.Compose([v2.Resize(SIZE, v2.InterpolationMode.BICUBIC), v2.CenterCrop(SIZE)])
_FAR = 10  # seconds that are worth a seek


class PeerTask(NamedTuple):
    path: str
    size: tuple[int, int]  # displayed width and height
    times: dict[str, float]  # by frame number, rising
    samples: list[list[int]]

    @property
    def frames(self) -> list[int]:
        return list(map(int, self.times))

    @property
    def scaled(self) -> tuple[int, int]:
        width, height = (int(SIZE * side / min(self.size)) for side in self.size)
        return width, height


def _crop(frame: np.ndarray) -> np.ndarray:
    top, left = (round((side - SIZE) / 2) for side in frame.shape[:2])
    return frame[top : top + SIZE, left : left + SIZE]


def torchcodec(job: PeerTask, seek_mode: str, inside: bool = False) -> Any:
    steps = [transforms.Resize(job.scaled[::-1]), transforms.CenterCrop((SIZE, SIZE))] if inside else None
    decoder = VideoDecoder(job.path, seek_mode=seek_mode, num_ffmpeg_threads=1, transforms=steps)
    frames = decoder.get_frames_at(job.frames).data
    return (frames if inside else FIT(frames)).permute(0, 2, 3, 1).numpy()


def decord(job: PeerTask) -> Any:
    width, height = job.scaled
    reader = sys.modules["decord"].VideoReader(job.path, width=width, height=height, num_threads=1)
    return list(map(_crop, reader.get_batch(job.frames).asnumpy()))


def _fitted(job: PeerTask, frames: Iterator[av.VideoFrame]) -> Iterator[np.ndarray]:
    scaler = av.video.reformatter.VideoReformatter()
    for frame in frames:
        turns = frame.rotation // 90
        size = job.scaled[:: -1 if turns % 2 else 1]
        scaled = scaler.reformat(frame, *size, "rgb24", interpolation="BICUBIC", threads=1)
        yield _crop(np.rot90(scaled.to_ndarray(), turns))


def pyav(
    job: PeerTask, find: Callable[[PeerTask, av.VideoStream, list[int]], Iterator[av.VideoFrame]]
) -> Iterator[np.ndarray]:
    with av.open(job.path, metadata_errors="replace") as container:
        stream = container.streams.video[0]
        stream.thread_count, stream.thread_type = 1, "AUTO"
        zero = (container.start_time or 0) / av.time_base
        wanted = [round((zero + time) / stream.time_base) for time in job.times.values()]
        yield from _fitted(job, find(job, stream, wanted))


def _seeking(
    job: PeerTask, stream: av.VideoStream, wanted: list[int], skip: bool = False
) -> Iterator[av.VideoFrame]:
    """Seeks when the container's index has a keyframe on the way. AVI has no times, so it is counted."""

    def decode() -> Iterator[av.VideoFrame]:
        for packet in stream.container.demux(stream):
            if skip and not counted:
                stream.codec_context.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            yield from packet.decode()

    decoded, now, counted = enumerate(decode()), 0, job.path.endswith(".avi")
    for number, pts in zip(job.frames, wanted, strict=True):
        if counted:
            yield next(frame for at, frame in decoded if at == number)
            continue
        table = stream.index_entries
        key = table.search_timestamp(pts)
        if (key > 0 and table[key].timestamp > now) or (pts - now) * stream.time_base > 6 * _FAR:
            stream.container.seek(pts, stream=stream)
            decoded = enumerate(decode())
        yield next(frame for _, frame in decoded if frame.pts >= pts)
        now = pts


def _keyframes(job: PeerTask, stream: av.VideoStream, wanted: list[int]) -> Iterator[av.VideoFrame]:
    """Decodes one packet for each frame."""
    keys = [packet for packet in stream.container.demux(stream) if packet.is_keyframe]
    for pts in wanted:
        packet = min(keys, key=lambda key: abs((key.dts if key.pts is None else key.pts) - pts))
        yield [*packet.decode(), *stream.codec_context.decode(None)][0]
        stream.codec_context.flush_buffers()


def ffmpeg_frames(job: PeerTask, around: int = 0, keyframes: bool = False) -> dict[int, np.ndarray]:
    """The job's frames by number, and `around` more on either side of each, from the FFmpeg command."""
    first, before = next(iter(job.times.values())), ["-threads", 1]
    skipped = job.frames[0] if first > 6 * _FAR and not job.path.endswith(".avi") and not keyframes else 0
    numbers = sorted({n for at in job.frames for n in range(max(at - around, skipped), at + around + 1)})
    if keyframes:  # it counts only the frames that it decodes, so these go by their times
        before += ["-skip_frame", "nokey"]
        ranges = [f"t,{time - 0.1},{time + 0.1}" for time in job.times.values()]
    else:
        before += ["-ss", first - 0.001] if skipped else []
        ranges = [f"n,{at - around - skipped},{at + around - skipped}" for at in job.frames]
    select = "+".join(f"between({limits})" for limits in ranges)
    graph = "setpts=PTS-STARTPTS,select='{}',scale={}:{}:flags=bicubic".format(select, *job.scaled)
    command = ["ffmpeg", "-nostdin", "-v", "error", "-filter_threads", 1, *before, "-i", job.path]
    command += ["-vf", graph, "-vsync", 0, "-frames:v", len(numbers)]
    command += ["-threads", 1, "-pix_fmt", "rgb24", "-f", "rawvideo", "-"]
    data = subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout
    frames = np.frombuffer(data, np.uint8).reshape(-1, *job.scaled[::-1], 3)
    return dict(zip(numbers, map(_crop, frames), strict=False))  # the video may end before the last of them


def ffmpeg(job: PeerTask, keyframes: bool = False) -> Any:
    return ffmpeg_frames(job, keyframes=keyframes).values()


def pillow(job: PeerTask, draft: bool = False) -> Any:
    image = Image.open(job.path)
    if draft:
        image.draft("RGB", job.scaled)
    return [np.asarray(FIT(image if image.mode == "RGB" else image.convert("RGB")))]


def torchvision(job: PeerTask) -> Any:
    """The quickest that we know of with a whole decode, as ours is: it resizes bytes in vector code."""
    return [FIT(decode_image(job.path, mode="RGB")).permute(1, 2, 0).contiguous().numpy()]


VIDEO_PEERS: dict[str, Callable[[PeerTask], Any]] = {
    "torchcodec, exact": partial(torchcodec, seek_mode="exact"),
    "torchcodec, approximate": partial(torchcodec, seek_mode="approximate"),
    "torchcodec, exact, transforms": partial(torchcodec, seek_mode="exact", inside=True),
    "decord": decord,
    "PyAV": partial(pyav, find=_seeking),
    "PyAV, skip_frame on each unwanted packet": partial(pyav, find=partial(_seeking, skip=True)),
    "FFmpeg": ffmpeg,
}
KEYFRAME_PEERS = {
    "PyAV, the keyframes' packets alone": partial(pyav, find=_keyframes),
    "FFmpeg, skip_frame nokey": partial(ffmpeg, keyframes=True),
}
DRAFT = "Pillow's draft + torchvision"
STILL_PEERS = {"Pillow + torchvision": pillow, "torchvision": torchvision, DRAFT: partial(pillow, draft=True)}
PEERS = VIDEO_PEERS | KEYFRAME_PEERS | STILL_PEERS
_writer: list[webdataset.TarWriter] = []


def _start(name: str, out: Path, ready: Any) -> None:
    if name == "decord":
        __import__("decord")  # it carries an FFmpeg of its own, which the other peers should not meet
    torch.set_num_threads(1)
    _writer.append(webdataset.TarWriter(f"{out}/{os.getpid()}.tar"))
    Finalize(None, _writer[0].close, exitpriority=0)
    ready.wait()


def _write(name: str, numbered: tuple[int, PeerTask]) -> None:
    number, job = numbered
    try:
        frames = dict(zip(job.frames, PEERS[name](job), strict=True))
    except Exception:  # noqa: BLE001  the check of its output counts the frames as wrong
        return
    for clip, wanted in enumerate(job.samples):
        sample: dict[str, Any] = {"__key__": f"{number}_{clip}", "txt": "a caption"}
        for place, frame in enumerate(wanted):
            Image.fromarray(frames[frame]).save(file := BytesIO(), "JPEG", quality=90)
            sample[f"{place:03d}.jpg"] = file.getvalue()
        _writer[0].write(sample)


def _peak_mb(_: int) -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def run_peer(name: str, jobs: list[PeerTask], out: Path, workers: int) -> Timing:
    """Write the jobs' samples to tars in `out`."""
    context = get_context("forkserver")  # it imports the libraries once for all runs
    context.set_forkserver_preload(["av", "torchcodec.decoders", "torchvision", "webdataset"])
    longest_first = sorted(enumerate(jobs), key=lambda pair: -os.path.getsize(pair[1].path))
    ready = context.Barrier(workers + 1)
    with context.Pool(workers, _start, [name, out, ready]) as pool:
        ready.wait(timeout=120)
        started = time.perf_counter()
        pool.map(partial(_write, name), longest_first, chunksize=1 + len(jobs) // 200)
        timing = Timing(time.perf_counter() - started, max(pool.map(_peak_mb, range(100), chunksize=1)))
        pool.close()
        pool.join()
    return timing
