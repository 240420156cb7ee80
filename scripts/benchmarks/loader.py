"""An epoch of normalized float32 batches of clips from JPEG shards, with two workers each."""

import ctypes
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
import torch
import webdataset
from torchvision.io import decode_jpeg

import prep
from benchmarks.commands import build, write_manifest
from benchmarks.harness import Bench
from benchmarks.profiles import profile
from benchmarks.workload import members
from prep.recipe import CLIP_MEAN, CLIP_STD

BATCH, WORKERS, SAMPLES = 32, 2, 2048
FLOOR, SCRIPT, SPDL = "decoding the JPEGs from memory", "webdataset + torchvision", "SPDL + torchvision"
_FILLED = "the same, and memset on the floats' memory"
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


class Work(NamedTuple):
    """What the peers do to a sample."""

    files: tuple[str, ...] = tuple(f"{number:03d}.jpg" for number in range(8))
    augment: Callable[[torch.Tensor], torch.Tensor] | None = None

    def buffer(self) -> torch.Tensor:
        return torch.empty(BATCH, len(self.files), 3, 224, 224)

    def decoded(self, samples: list[dict[str, Any]]) -> tuple[list[torch.Tensor], torch.Tensor]:
        files = [bytearray(sample[name]) for sample in samples for name in self.files]
        ids = np.stack([np.load(BytesIO(sample["tokens.npy"]))[0] for sample in samples])
        frames = decode_jpeg([torch.frombuffer(file, dtype=torch.uint8) for file in files])
        return list(map(self.augment, frames)) if self.augment else frames, torch.from_numpy(ids)

    def in_shared_memory(self, samples: list[dict[str, Any]]) -> tuple[torch.Tensor, torch.Tensor]:
        """The frames travel as bytes, in the order in which the decoder wrote them."""
        frames, ids = self.decoded(samples)
        return torch.utils.data.default_collate([frame.permute(1, 2, 0) for frame in frames]), ids


def script(out: Path, work: Work) -> Callable[[], int]:
    options = {"num_workers": WORKERS, "persistent_workers": True, "collate_fn": work.in_shared_memory}
    batches, buffer = torch.utils.data.DataLoader(_shuffled(out), BATCH, **options), work.buffer()

    def step(frames: torch.Tensor, ids: torch.Tensor) -> int:
        normalize_into(buffer.flatten(0, 1), frames.permute(0, 3, 1, 2))
        return len(ids)

    return lambda: sum(step(*batch) for batch in batches)


def spdl(out: Path, work: Work) -> Callable[[], int]:
    """Threads, as SPDL advises, so nothing travels. torchvision decodes, and the buffers are reused."""
    from spdl.pipeline import PipelineBuilder  # the GPU benchmark imports this file, and runs without SPDL

    buffers = cycle([work.buffer() for _ in range(WORKERS + 4)])

    def assemble(samples: list[dict[str, Any]]) -> tuple[torch.Tensor, torch.Tensor]:
        buffer, ids = next(buffers), []
        for clip, sample in zip(buffer, samples, strict=True):
            frames, row = work.decoded([sample])
            normalize_into(clip, frames)
            ids.append(row)
        return buffer, torch.cat(ids)

    def epoch() -> Iterator[int]:
        stages = PipelineBuilder().add_source(_shuffled(out)).aggregate(BATCH)
        pipeline = stages.pipe(assemble, concurrency=WORKERS).add_sink(2).build(num_threads=WORKERS + 1)
        with pipeline.auto_stop():
            yield from (len(ids) for _, ids in pipeline)

    return lambda: sum(epoch())


def _decode_alone(out: Path, fill: bool = False) -> Callable[[], object]:
    """`fill` also has `memset` go over as much memory as the floats take, which fits in no cache."""
    jpegs = [data for name, data in members(out / "shards").items() if name.endswith(".jpg")]
    floats = np.ones((WORKERS, BATCH, 8 * 3 * 224 * 224 * fill), np.float32)

    def share(first: int) -> None:
        buffer, clips = np.empty((224, 224, 3), np.uint8), cycle(floats[first])
        for number, jpeg in enumerate(jpegs[first::WORKERS]):
            simplejpeg.decode_jpeg(jpeg, buffer=buffer)
            if fill and number % 8 == 7:
                ctypes.memset((clip := next(clips)).ctypes.data, 0, clip.nbytes)

    return lambda: list(ThreadPoolExecutor(WORKERS).map(share, range(WORKERS)))


def contenders_on(out: Path) -> dict[str, Callable[[], object]]:
    ours = prep.Loader(out, batch_size=BATCH, num_workers=WORKERS)
    return {
        "prep": lambda: sum(len(batch["keys"]) for batch in ours),
        SCRIPT: script(out, Work()),
        SPDL: spdl(out, Work()),
    }


def run(bench: Bench) -> None:
    threads = torch.get_num_threads()
    # The workers fill the cores, and torch's own threads would only spin beside them.
    torch.set_num_threads(1)
    contenders = contenders_on(out := make_dataset(bench))
    # The script forks first, or its workers would share the others' buffers and split their huge pages.
    assert [contenders[name]() for name in (SCRIPT, SPDL, "prep")] == [SAMPLES] * 3
    floors = {FLOOR: _decode_alone(out), _FILLED: _decode_alone(out, fill=True)}
    race = bench.race(
        "Loading clips",
        contenders | floors,
        items=SAMPLES,
        unit="clips",
        aside=dict.fromkeys(floors, "a floor"),
    )
    if (share := race.rate("prep") / race.rate(FLOOR)) < 0.9:
        print(f"\n{profile(lambda: sum(1 for _ in prep.Loader(out, BATCH)))}")
    bench.note("Loader, clips, to decoding alone (target 90%)", f"{share:.0%}")
    torch.set_num_threads(threads)
