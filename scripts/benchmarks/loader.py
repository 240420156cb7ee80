"""An epoch of normalized float32 batches from JPEG shards, with two workers each."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import torch
import webdataset
from torchvision.io import decode_jpeg

import prep
from benchmarks.commands import build, write_manifest
from benchmarks.harness import Bench, Race
from benchmarks.profiles import profile
from benchmarks.workload import members
from prep.recipe import CLIP_MEAN, CLIP_STD

BATCH, WORKERS, SAMPLES = 32, 2, 2048
SHAPE = (BATCH, 8, 3, 224, 224)
FLOOR, SCRIPT, SPDL = "decoding the JPEGs from memory", "webdataset + torchvision", "SPDL + torchvision"
_GAIN = (1 / (255 * torch.tensor(CLIP_STD))).view(3, 1, 1)
_BIAS = (-torch.tensor(CLIP_MEAN) / torch.tensor(CLIP_STD)).view(3, 1, 1)


def make_dataset(bench: Bench) -> Path:
    rows = [(bench.videos[n % len(bench.videos)], "a caption", n / 1e4) for n in range(SAMPLES)]
    build(write_manifest(bench.scratch / "loader.csv", rows), "--shard-size", 128, "--shuffle", 0)
    return bench.scratch / "loader.out"


def normalize_into(out: torch.Tensor, frames: Any) -> None:
    """A frame at a time, so that each step finds the last one's result in the cache."""
    for place, frame in zip(out, frames, strict=True):
        place.copy_(frame).mul_(_GAIN).add_(_BIAS)


def _shuffled(out: Path) -> Any:
    return webdataset.WebDataset(sorted(map(str, out.glob("shards/*.tar"))), shardshuffle=16).shuffle(200)


def _decoded(samples: list[dict[str, Any]]) -> tuple[list[torch.Tensor], torch.Tensor]:
    files = [bytearray(sample[f"{number:03d}.jpg"]) for sample in samples for number in range(8)]
    ids = np.stack([np.load(BytesIO(sample["tokens.npy"]))[0] for sample in samples])
    return decode_jpeg([torch.frombuffer(file, dtype=torch.uint8) for file in files]), torch.from_numpy(ids)


def _in_shared_memory(samples: list[dict[str, Any]]) -> tuple[torch.Tensor, torch.Tensor]:
    """The frames travel as bytes, in the order in which the decoder wrote them."""
    frames, ids = _decoded(samples)
    return torch.utils.data.default_collate([frame.permute(1, 2, 0) for frame in frames]), ids


def _script(out: Path) -> Callable[[], int]:
    options = {"num_workers": WORKERS, "persistent_workers": True, "collate_fn": _in_shared_memory}
    batches, buffer = torch.utils.data.DataLoader(_shuffled(out), BATCH, **options), torch.empty(SHAPE)

    def step(frames: torch.Tensor, ids: torch.Tensor) -> int:
        normalize_into(buffer.flatten(0, 1), frames.permute(0, 3, 1, 2))
        return len(ids)

    return lambda: sum(step(*batch) for batch in batches)


def _spdl(out: Path) -> Callable[[], int]:
    """Threads, as SPDL advises, so nothing travels. torchvision decodes, and the buffers are reused."""
    from spdl.pipeline import PipelineBuilder  # the GPU benchmark imports this file, and runs without SPDL

    buffers = cycle([torch.empty(SHAPE) for _ in range(WORKERS + 4)])

    def assemble(samples: list[dict[str, Any]]) -> tuple[torch.Tensor, torch.Tensor]:
        buffer, ids = next(buffers), []
        for clip, sample in zip(buffer, samples, strict=True):
            frames, row = _decoded([sample])
            normalize_into(clip, frames)
            ids.append(row)
        return buffer, torch.cat(ids)

    def epoch() -> Iterator[int]:
        stages = PipelineBuilder().add_source(_shuffled(out)).aggregate(BATCH)
        pipeline = stages.pipe(assemble, concurrency=WORKERS).add_sink(2).build(num_threads=WORKERS + 1)
        with pipeline.auto_stop():
            yield from (len(ids) for _, ids in pipeline)

    return lambda: sum(epoch())


def _decode_alone(out: Path) -> Callable[[], object]:
    jpegs = [data for name, data in members(out / "shards").items() if name.endswith(".jpg")]

    def share(first: int) -> None:
        buffer = np.empty((224, 224, 3), np.uint8)
        for jpeg in jpegs[first::WORKERS]:
            simplejpeg.decode_jpeg(jpeg, buffer=buffer)

    return lambda: list(ThreadPoolExecutor(WORKERS).map(share, range(WORKERS)))


def contenders_on(out: Path) -> dict[str, Callable[[], object]]:
    ours = prep.Loader(out, batch_size=BATCH, num_workers=WORKERS)
    return {"prep": lambda: sum(len(batch["keys"]) for batch in ours), SCRIPT: _script(out), SPDL: _spdl(out)}


def run(bench: Bench) -> None:
    threads = torch.get_num_threads()
    # The workers fill the cores, and torch's own threads would only spin beside them.
    torch.set_num_threads(1)
    contenders = contenders_on(out := make_dataset(bench))
    # The script forks first, or its workers would share the others' buffers and split their huge pages.
    assert [contenders[name]() for name in (SCRIPT, SPDL, "prep")] == [SAMPLES] * 3
    runs = bench.measure(contenders | {FLOOR: _decode_alone(out)})
    for title, peer, target in [("Loader", SCRIPT, 3), ("Loader, to SPDL", SPDL, None)]:
        compared = {name: runs[name] for name in ("prep", peer, FLOOR)}
        race = Race(title, SAMPLES, "clips", target, compared, {FLOOR: "the floor"})
        bench.report(race, lambda: profile(lambda: sum(1 for _ in prep.Loader(out, BATCH))))
    torch.set_num_threads(threads)
