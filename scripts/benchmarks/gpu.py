"""The lookup kernel, the loader and NVDEC builds. Without a GPU, the same steps are rehearsed on the CPU."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torchcodec.decoders import VideoDecoder
from torchcodec.encoders import JpegEncoder

import prep
from benchmarks.commands import build, copies
from benchmarks.harness import Bench, Timing
from benchmarks.loader import BATCH, SAMPLES, make_dataset, peer_loader
from benchmarks.normalize import torchvision_normalize
from benchmarks.peers import FIT
from benchmarks.workload import CORES
from prep.build.execution import CUDA_WORKERS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_REPEATS = 20


def finished(work: Callable[[], object], times: int = 1) -> Callable[[], None]:
    """Warmed up, and waiting for the device."""

    def repeat() -> None:
        for _ in range(times):
            work()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    repeat()
    return repeat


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


def loader(bench: Bench) -> None:
    out = make_dataset(bench)
    ours = partial(prep.Loader, out, BATCH, num_workers=CORES, device=DEVICE)
    on_host, on_device, theirs = ours(), ours(decode_on_device=True), peer_loader(out, CORES, pin_memory=True)
    epochs = {
        "prep": lambda: sum(1 for _ in on_host),
        "prep, decode_on_device": lambda: sum(1 for _ in on_device),
        "webdataset + Pillow + torchvision": lambda: sum(
            len(x.to(DEVICE, non_blocking=True)) for x, _ in theirs
        ),
    }
    contenders, aside = (
        {name: finished(epoch) for name, epoch in epochs.items()},
        {"prep, decode_on_device": "ours"},
    )
    bench.race("Loader to the device", contenders, items=SAMPLES, unit="clips", aside=aside)


def _torchcodec_jpegs(path: object) -> list[torch.Tensor]:
    decoder = VideoDecoder(str(path), device=DEVICE)
    frames = FIT(decoder.get_frames_at([(2 * n + 1) * len(decoder) // 16 for n in range(8)]).data)
    return [JpegEncoder(frame.contiguous()).to_tensor(quality=90).cpu() for frame in frames]


def builds(bench: Bench) -> None:
    count = 2000 // len(bench.videos) + 1 if DEVICE == "cuda" else 1  # starting torch takes seconds
    manifest = copies(bench.scratch / "clips.csv", [(clip, "a caption") for clip in bench.videos], count)
    with ThreadPoolExecutor(CUDA_WORKERS) as threads:
        contenders: dict[str, Callable[[], Timing | None]] = {
            "prep": partial(build, manifest, "--device", DEVICE, "--decoder", "torchcodec"),
            "prep on the CPU": partial(build, manifest),
            "torchcodec, writing nothing": finished(
                lambda: list(threads.map(_torchcodec_jpegs, bench.videos * count))
            ),
        }
        aside = {"prep on the CPU": "ours"}
        bench.race(
            "Build on the device", contenders, items=count * len(bench.videos), unit="clips", aside=aside
        )
