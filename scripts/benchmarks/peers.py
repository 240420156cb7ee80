"""What a careful user would write with other libraries: `python -m benchmarks.peers NAME JOBS OUT WORKERS`.

One single-threaded process a core resizes, encodes with Pillow and writes with webdataset. Peers are handed
the numbers and times of their frames, tokenize nothing, and print their seconds with imports left out.
"""

import json
import os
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
from torchvision.transforms import v2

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


def pyav(job: PeerTask) -> Iterator[np.ndarray]:
    """Seeks when the container's index has a keyframe on the way. AVI has no times, so it is counted."""
    with av.open(job.path) as container:
        stream, scaler = container.streams.video[0], av.video.reformatter.VideoReformatter()
        stream.thread_count, stream.thread_type = 1, "AUTO"
        decoded, now = enumerate(container.decode(stream)), 0
        for number, seconds in job.times.items():
            if job.path.endswith(".avi"):
                frame = next(frame for at, frame in decoded if at == int(number))
            else:
                pts, table = (
                    (stream.start_time or 0) + round(seconds / stream.time_base),
                    stream.index_entries,
                )
                key = table.search_timestamp(pts)
                if (key > 0 and table[key].timestamp > now) or (pts - now) * stream.time_base > 6 * _FAR:
                    container.seek(pts, stream=stream)
                    decoded = enumerate(container.decode(stream))
                frame, now = next(frame for _, frame in decoded if frame.pts >= pts), pts
            turns = frame.rotation // 90
            size = job.scaled[:: -1 if turns % 2 else 1]
            scaled = scaler.reformat(frame, *size, "rgb24", interpolation="BICUBIC", threads=1)
            yield _crop(np.rot90(scaled.to_ndarray(), turns))


def ffmpeg(job: PeerTask, keyframes: bool = False) -> Any:
    first, before = next(iter(job.times.values())), ["-threads", 1]
    skipped = job.frames[0] if first > _FAR and not job.path.endswith(".avi") and not keyframes else 0
    before += ["-skip_frame", "nokey"] if keyframes else ["-ss", first - 0.001] if skipped else []
    select = "1" if keyframes else "+".join(f"eq(n\\,{frame - skipped})" for frame in job.frames)
    graph = "select={},scale={}:{}:flags=bicubic".format(select, *job.scaled)
    command = ["ffmpeg", "-nostdin", "-v", "error", "-filter_threads", 1, *before, "-i", job.path]
    command += ["-vf", graph, "-vsync", 0, *([] if keyframes else ["-frames:v", len(job.frames)])]
    command += ["-threads", 1, "-pix_fmt", "rgb24", "-f", "rawvideo", "-"]
    data = subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout
    frames = np.frombuffer(data, np.uint8).reshape(-1, *job.scaled[::-1], 3)
    return [_crop(frames[n * len(frames) // len(job.frames)]) for n in range(len(job.frames))]


def pillow(job: PeerTask, draft: bool = False) -> Any:
    image = Image.open(job.path)
    if draft:
        image.draft("RGB", job.scaled)
    return [np.asarray(FIT(image if image.mode == "RGB" else image.convert("RGB")))]


VIDEO_PEERS: dict[str, Callable[[PeerTask], Any]] = {
    "torchcodec, exact": partial(torchcodec, seek_mode="exact"),
    "torchcodec, approximate": partial(torchcodec, seek_mode="approximate"),
    "torchcodec, exact, transforms": partial(torchcodec, seek_mode="exact", inside=True),
    "decord": decord,
    "PyAV": pyav,
    "FFmpeg": ffmpeg,
}
PEERS = VIDEO_PEERS | {
    "FFmpeg, keyframes alone": partial(ffmpeg, keyframes=True),
    "Pillow + torchvision": pillow,
    "Pillow's draft + torchvision": partial(pillow, draft=True),
}
_writer: list[webdataset.TarWriter] = []


def _start(out: str) -> None:
    torch.set_num_threads(1)
    _writer.append(webdataset.TarWriter(f"{out}/{os.getpid()}.tar"))
    Finalize(None, _writer[0].close, exitpriority=0)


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


def main(name: str, jobs_file: str, out: str, workers: str) -> None:
    if name == "decord":
        __import__("decord")  # it carries an FFmpeg of its own, which the other peers should not meet
    jobs = [PeerTask(*job) for job in json.loads(Path(jobs_file).read_text())]
    longest_first = sorted(enumerate(jobs), key=lambda pair: -os.path.getsize(pair[1].path))
    with get_context("fork").Pool(int(workers), _start, [out]) as pool:
        pool.map(int, range(100))
        started = time.perf_counter()
        pool.map(partial(_write, name), longest_first, chunksize=1)
        print(time.perf_counter() - started)
        pool.close()
        pool.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
