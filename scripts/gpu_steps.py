"""The steps of `scripts/gpu`, each run in a process of its own: `STEP DEVICE CLIPS SCRATCH`.

A step notes its figures before it judges them, so that a failure tells as much as a success.
"""

import json
import os
import platform
import subprocess
import sys
import tempfile
from collections import Counter
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import av
import torch
from torchvision.transforms import v2

import prep
from benchmarks.commands import prep as command
from benchmarks.commands import write_manifest
from benchmarks.harness import Bench
from prep.pixels.normalize import _triton_runs
from prep.recipe import CLIP_MEAN, CLIP_STD
from prep.values import Span
from prep.video.decode.nvdec import card_decodes
from prep.video.extract import extract_clips

STEP, DEVICE, CLIPS, SCRATCH = sys.argv[1], sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4])
ON_GPU = DEVICE == "cuda"
bench = Bench(CLIPS, Path(tempfile.mkdtemp(dir=SCRATCH)), *((2, 4) if ON_GPU else (1, 0.1)))
figures: dict[str, Any] = {}


def note(**found: Any) -> None:
    print(found)
    figures.update(found)
    (SCRATCH / f"{STEP}.json").write_text(json.dumps(figures))


def card() -> None:
    names = "av", "torch", "torchcodec", "triton", "transformers"
    note(python=platform.python_version(), cores=len(os.sched_getaffinity(0)), clips=len(bench.videos))
    note(versions={name: metadata.version(name) for name in names})
    av.logging.set_level(av.logging.INFO)  # FFmpeg gives its reasons only to its log
    av.logging.restore_default_callback()
    codecs = [(codec, "yuv420p") for codec in ("h264", "hevc", "vp8", "vp9", "av1", "mpeg2video", "mpeg4")]
    codecs += [(codec, "yuv420p10le") for codec in ("hevc", "vp9", "av1")]
    note(decodes=[" ".join(pair) for pair in codecs if card_decodes("cuda", *pair)])
    if ON_GPU:
        subprocess.run(["nvidia-smi"], check=False)
        note(card=torch.cuda.get_device_name())
        assert figures["decodes"], "FFmpeg cannot reach NVDEC"


def _build(name: str, *flags: object) -> Path:
    """Four workers, so that with nvdec none is on the CPU."""
    manifest = write_manifest(SCRATCH / "clips.csv", [(clip, clip.stem) for clip in bench.videos])
    finished = command("build", manifest, SCRATCH / name, "--workers", 4 if ON_GPU else 1, *flags)
    print(finished.output)
    counts = json.loads((SCRATCH / name / "dataset.json").read_text())["counts"]
    counts = {key: counts[key] for key in ("samples", "rejected", "cpu_fallbacks", "cpu_fallback_reasons")}
    note(build_seconds=round(finished.seconds, 1), counts=counts)
    assert not counts["rejected"]
    return SCRATCH / name


def _batches(out: Path, **options: Any) -> torch.Tensor:
    batches = [batch["pixel_values"].clone() for batch in prep.Loader(out, 8, evaluate=True, **options)]
    assert {batch.device.type for batch in batches} == {options.get("device", "cpu")}
    return torch.cat(batches).cpu()


def _worst_psnr(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Of any frame, in decibels, up to 99."""
    error = (found - expected) * torch.tensor(CLIP_STD).view(3, 1, 1)
    return round(-10 * error.square().mean((-3, -2, -1)).max().clamp(min=10**-9.9).log10().item(), 1)


def _decode_here(decoder: str) -> None:
    """Without workers, where FFmpeg's log is seen, and each file can be named."""
    av.logging.set_level(av.logging.ERROR)
    av.logging.restore_default_callback()
    reasons: Counter[str] = Counter()
    for video in bench.videos if ON_GPU else bench.videos[:2]:
        [(_, clip)] = extract_clips(video, [Span()], prep.Recipe(), decoder=decoder, device=DEVICE)
        reasons[reason := str(getattr(clip, "cpu_fallback", clip)) or "none"] += 1
        print(f"{video.name}: {reason}")
    note(left_the_device=reasons)


def _check_build(decoder: str) -> Path:
    """From `prep build` to normalized batches on the device."""
    _decode_here(decoder)
    out = _build(STEP, "--device", DEVICE, "--decoder", decoder)
    note(worst_psnr=_worst_psnr(_batches(out, device=DEVICE), _batches(SCRATCH / "on_cpu")))
    assert figures["counts"]["cpu_fallbacks"] < len(bench.videos) / 2, "most clips left the GPU"
    assert figures["worst_psnr"] > 30
    return out


def on_cpu() -> None:
    _build("on_cpu")


def nvdec() -> None:
    out = _check_build("nvdec" if ON_GPU else "pyav")
    ours, expected = (
        [tar.read_bytes() for tar in sorted(f.glob("shards/*.tar"))] for f in (out, SCRATCH / "on_cpu")
    )
    note(same_bytes=ours == expected != [])
    assert figures["same_bytes"]


def torchcodec() -> None:
    _check_build("torchcodec")


def vali() -> None:
    if find_spec("python_vali"):
        _check_build("vali")
    else:
        note(skipped="not installed: pack with --extra vali")


def lookup() -> None:
    frames = torch.randint(256, (16, 224, 224, 3), dtype=torch.uint8)
    wrong = []
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for name, part in (("whole", lambda x: x), ("cropped", lambda x: x[:, 3:200, 5:190])):  # two kernels
            expected = v2.Normalize(CLIP_MEAN, CLIP_STD)(part(frames).permute(0, 3, 1, 2) / 255).to(dtype)
            found = prep.Normalize(dtype=dtype).to(DEVICE)(part(frames.to(DEVICE)))
            wrong += [f"{name} {dtype}"] * (not torch.equal(found.cpu(), expected))
    note(wrong=wrong, triton=_triton_runs(found.device))
    assert not wrong
    assert figures["triton"] == ON_GPU


def batches() -> None:
    expected = _batches(SCRATCH / "on_cpu")
    note(same_values=torch.equal(_batches(SCRATCH / "on_cpu", device=DEVICE, num_workers=2), expected))
    decoded = _batches(SCRATCH / "on_cpu", device=DEVICE, decode_on_device=True)
    note(worst_psnr_of_decode_on_device=_worst_psnr(decoded, expected))
    assert figures["same_values"]
    assert figures["worst_psnr_of_decode_on_device"] > 30


def _time(area: str, function: str) -> None:
    assert torch.cuda.is_available() == ON_GPU, "the benchmarks use a GPU exactly when torch sees one"
    try:
        getattr(import_module(f"benchmarks.{area}"), function)(bench)
    finally:
        for race in bench.races:
            rates = {name: round(race.rate(name), 2) for name in race.runs}
            note(
                **{race.title: {"ratio": round(race.ratio, 2), "goal": race.target, f"{race.unit}/s": rates}}
            )


def time_lookup() -> None:
    _time("gpu", "kernel")


def time_builds() -> None:
    if ON_GPU:  # one long round, in which a build's start-up weighs little
        bench.rounds, bench.seconds = 1, 10
    _time("gpu", "builds")


def time_loader() -> None:
    _time("gpu", "loader")


def time_embed() -> None:
    _time("embed", "run")


if __name__ == "__main__":
    globals()[STEP]()
