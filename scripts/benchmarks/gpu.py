"""The lookup kernel, the loader and NVDEC builds. Without a GPU, the same steps are rehearsed on the CPU."""

import math
import os
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import simplejpeg
import torch
import webdataset
from torch.utils.data import DataLoader, default_collate
from torchvision.io import decode_jpeg
from torchvision.transforms import v2

import prep
from benchmarks.commands import build, copies, write_manifest
from benchmarks.harness import Bench, Timing
from benchmarks.normalize import torchvision_normalize

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CORES = len(os.sched_getaffinity(0))
BATCH, SAMPLES = 32, 2048 if DEVICE == "cuda" else 64
FIT = v2.Compose([v2.Resize(224, v2.InterpolationMode.BICUBIC), v2.CenterCrop(224)])
_REPEATS = 20
_CLIPS_A_SECOND = 100  # about what a large machine builds


def finished(work: Callable[[], object], times: int = 1) -> Callable[[], None]:
    """Warmed up, and waiting for the device."""

    def repeat() -> None:
        for _ in range(times):
            work()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    repeat()
    return repeat


def working(makers: dict[str, Callable[[], Any]]) -> dict[str, Any]:
    """The contenders that get through their warm-up. One that fails must not cost the others' figures."""
    contenders = {}
    for name, make in makers.items():
        try:
            contenders[name] = make()
        except Exception:
            print(f"{name} is left out:\n{traceback.format_exc()}", flush=True)
            if name == next(iter(makers)):
                raise
    return contenders


def run(bench: Bench) -> None:
    bench.note(
        "Device", torch.cuda.get_device_name() if DEVICE == "cuda" else "no GPU: these figures mean nothing"
    )
    kernel(bench)
    loader(bench)
    builds(bench)


def kernel(bench: Bench) -> None:
    count = 2048 if DEVICE == "cuda" else 32
    frames = torch.randint(256, (count, 224, 224, 3), dtype=torch.uint8, device=DEVICE)
    for dtype in (torch.float32, torch.bfloat16):
        normalize = prep.Normalize(dtype=dtype).to(DEVICE)
        traffic = frames.numel() * (1 + dtype.itemsize)
        source, target = (torch.empty(traffic // 2, dtype=torch.uint8, device=DEVICE) for _ in range(2))
        steps = {"prep": partial(normalize, frames), "a copy of as many bytes": partial(target.copy_, source)}
        contenders = {name: finished(step, _REPEATS) for name, step in steps.items()}
        bench.race(f"Lookup to {dtype}", contenders, items=_REPEATS * traffic / 1e9, unit="GB", target=0.85)
    steps = {"prep": prep.Normalize().to(DEVICE), "torchvision v2": torchvision_normalize(True)}
    contenders = {name: finished(partial(step, frames), _REPEATS) for name, step in steps.items()}
    bench.race("Normalize on the device", contenders, items=_REPEATS * count, unit="frames")


def _jpeg_tensors(sample: dict[str, Any]) -> list[torch.Tensor]:
    return [torch.frombuffer(bytearray(sample[f"{n:03d}.jpg"]), dtype=torch.uint8) for n in range(8)]


def _decoded(batch: list[dict[str, Any]]) -> torch.Tensor:
    return default_collate(decode_jpeg([jpeg for sample in batch for jpeg in _jpeg_tensors(sample)]))


def _packed(batch: list[dict[str, Any]]) -> tuple[torch.Tensor, list[int]]:
    """One tensor passes between processes far quicker than hundreds."""
    jpegs = [jpeg for sample in batch for jpeg in _jpeg_tensors(sample)]
    return torch.cat(jpegs), list(map(len, jpegs))


def _peer_epoch(out: Path, *, nvjpeg: bool) -> Callable[[], int]:
    """webdataset and torchvision, with bytes between processes and normalization on the device."""
    shards = webdataset.WebDataset(sorted(map(str, out.glob("shards/*.tar"))), shardshuffle=16).shuffle(200)
    options = {"collate_fn": _packed} if nvjpeg else {"collate_fn": _decoded, "pin_memory": DEVICE == "cuda"}
    batches = DataLoader(shards, BATCH, num_workers=CORES, persistent_workers=True, **options)
    normalize = torchvision_normalize(True)

    def step(batch: Any) -> int:
        if nvjpeg:
            batch = torch.stack(decode_jpeg(list(batch[0].split(batch[1])), device=DEVICE))
        return len(normalize(batch.to(DEVICE, non_blocking=True).movedim(1, -1)))

    return lambda: sum(map(step, batches))


def loader(bench: Bench) -> None:
    rows = [(bench.videos[n % len(bench.videos)], "a caption", n / 1e4) for n in range(SAMPLES)]
    manifest = write_manifest(bench.scratch / "loader.csv", rows)
    build(
        manifest, "--shard-size", max(SAMPLES // CORES, 1), "--shuffle", 0
    )  # a shard for each peer's worker
    out, epochs = manifest.with_suffix(".out"), 2 if DEVICE == "cuda" else 1
    ours = partial(prep.Loader, out, BATCH, num_workers=CORES, device=DEVICE)
    on_host, on_device = ours(), cache(partial(ours, decode_on_device=True))
    steps = {
        "prep": lambda: sum(1 for _ in on_host),
        "prep, decode_on_device": lambda: sum(1 for _ in on_device()),
        "webdataset + torchvision": _peer_epoch(out, nvjpeg=False),
        "webdataset + torchvision's nvJPEG": _peer_epoch(out, nvjpeg=True),
    }
    aside = {"prep, decode_on_device": "ours", "webdataset + torchvision": "not the goal's peer"}
    contenders = working({name: partial(finished, epoch, epochs) for name, epoch in steps.items()})
    bench.race(
        "Loader to the device", contenders, items=epochs * SAMPLES, unit="clips", target=2, aside=aside
    )


class TorchcodecScript:
    """NVDEC as torchcodec's guide advises: threads in one process, a stream each, and its decoders cached."""

    def __init__(self, paths: list[Path], out: Path, threads: int) -> None:
        from torchcodec.decoders import VideoDecoder, set_nvdec_cache_capacity

        self._open = partial(VideoDecoder, device=DEVICE)
        self._paths, self._out, self._threads = paths, out, threads
        self._own = threading.local()
        set_nvdec_cache_capacity(128)

    def __call__(self) -> None:
        with ThreadPoolExecutor(self._threads) as pool, webdataset.TarWriter(str(self._out)) as shard:
            for number, jpegs in enumerate(pool.map(self._jpegs, self._paths)):
                shard.write({"__key__": str(number)} | {f"{n:03d}.jpg": jpeg for n, jpeg in enumerate(jpegs)})

    def _jpegs(self, path: Path) -> list[bytes]:
        if not hasattr(self._own, "stream"):
            self._own.stream = torch.cuda.Stream() if DEVICE == "cuda" else None
        with torch.cuda.stream(self._own.stream):
            decoder = self._open(path)
            frames = decoder.get_frames_at([(2 * n + 1) * len(decoder) // 16 for n in range(8)]).data
            frames = FIT(frames).permute(0, 2, 3, 1).contiguous().cpu().numpy()
        return [simplejpeg.encode_jpeg(frame, 90, colorsubsampling="420") for frame in frames]


def builds(bench: Bench) -> None:
    """The script's imports, its CUDA context and its first decoders are left out of its time."""
    count = math.ceil(bench.seconds * _CLIPS_A_SECOND / len(bench.videos)) if DEVICE == "cuda" else 1
    manifest = copies(bench.scratch / "clips.csv", [(clip, "a caption") for clip in bench.videos], count)
    script = partial(TorchcodecScript, out=bench.scratch / "peer.tar", threads=CORES)
    few = copies(bench.scratch / "few.csv", [(bench.videos[0], "a caption")], 1)

    def ours(*flags: str) -> Callable[[], Timing]:
        build(few, *flags)
        return partial(build, manifest, *flags)

    def peer() -> Callable[[], None]:
        script(bench.videos * min(count, 4))()
        return script(bench.videos * count)

    contenders = working(
        {
            "prep": partial(ours, "--device", DEVICE, *["--decoder", "nvdec"] * (DEVICE == "cuda")),
            "prep with torchcodec": partial(ours, "--device", DEVICE, "--decoder", "torchcodec"),
            "prep on the CPU": ours,
            "a torchcodec script": peer,
        }
    )
    items, aside = (
        count * len(bench.videos),
        dict.fromkeys(["prep with torchcodec", "prep on the CPU"], "ours"),
    )
    bench.race("Build on the device", contenders, items=items, unit="clips", target=1.5, aside=aside)
