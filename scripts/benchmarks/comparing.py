"""`prep compare` on five views of 10,000 pictures and more, whose embeddings are stored."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

import prep
from benchmarks.harness import Bench
from prep.comparing.options import MODEL, TEXT_MODEL
from prep.dataset.annotations import Annotation
from prep.dataset.caption_lists import CAPTION, CAPTIONS, TEXT_EMBEDDINGS
from prep.dataset.embeddings import vector_column
from prep.dataset.reader import Selection

_SAMPLES, _TESTED, _WIDTH = 10_400, 1000, 384


def run(bench: Bench) -> None:
    views = make(bench.scratch)
    started = time.monotonic()
    command = [sys.executable, "-m", "prep", "compare", *views, "--test", bench.scratch / "test"]
    subprocess.run(command, check=True, capture_output=True)
    bench.note(
        "compare, on five selections of 10,000 samples", f"{time.monotonic() - started:.0f} s (target 60)"
    )


def make(folder: Path) -> list[Path]:
    _embedded(folder / "test", _TESTED, 0)
    _embedded(folder / "all", _SAMPLES, 1)
    views = [folder / f"view-{number}" for number in range(5)]
    for number, view in enumerate(views):  # of different sizes, so that each needs its own random part
        prep.open(folder / "all").select(view, where=f"row >= {100 * number}", view=True)
    return views


def _embedded(out: Path, count: int, seed: int) -> None:
    draw = np.random.default_rng(seed)
    pictures = (Image.fromarray(draw.integers(0, 256, (8, 8, 3), np.uint8)) for _ in range(count))
    prep.build_dataset(
        ({"image": one, "caption": f"{seed} {n}"} for n, one in enumerate(pictures)), out, size=112
    )
    reader = Selection(out)
    for shard in reader.shards:
        keys, texts = reader.columns(shard, ["key", "caption"]).columns
        frames, words = draw.standard_normal((2, shard.samples, _WIDTH), np.float32) / np.float32(_WIDTH**0.5)
        table = pa.table({"key": keys, "frames": vector_column(frames)})
        Annotation(reader, "frames").write(shard, {"kind": "embedding", "model": MODEL}, table)
        offsets = pa.array(range(shard.samples + 1), pa.int32())
        captions = pa.array([("caption", text, None) for text in texts.to_pylist()], CAPTION)
        lists = {CAPTIONS: captions, TEXT_EMBEDDINGS: vector_column(words)}
        table = pa.table(
            {"key": keys} | {name: pa.ListArray.from_arrays(offsets, one) for name, one in lists.items()}
        )
        origin = {"kind": "text", "model": TEXT_MODEL, "captions": ["caption"]}
        Annotation(reader, "texts").write(shard, origin, table)
