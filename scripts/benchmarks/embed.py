"""`prep embed` against plain transformers in float32: the loaded model, the whole command, and the cosine.

The model is SigLIP base from the hub. The pictures are frames of the clips, and no two are the same, as prep
would embed those once. `--seconds` is how long the loaded peer runs. A command gets four times the work.
"""

import shutil
import sys
from itertools import islice
from pathlib import Path
from timeit import timeit

import av
import numpy as np
import torch
from PIL import Image

from benchmarks import commands
from benchmarks.harness import Bench, Timing
from benchmarks.plain_embed import BATCH, Plain
from prep import build_dataset
from prep.annotate.encoders import load_encoder
from prep.annotate.options import ModelOptions
from prep.dataset.embeddings import embeddings, find_embeddings
from prep.dataset.reader import Selection
from prep.progress import Progress

MODEL = "google/siglip-base-patch16-224"
MOST_BATCHES = 8


def run(bench: Bench) -> None:
    plain, blank = Plain(MODEL), torch.zeros(BATCH, 3, 224, 224)
    once = min(timeit(lambda: plain.embed(blank.to(plain.model.device)), number=1) for _ in range(2))
    batches = min(round(bench.seconds / once) or 1, MOST_BATCHES)
    _dataset(bench, out := bench.scratch / "out", 4 * batches * BATCH)
    _race_models(bench, plain, out, batches)
    _race_commands(bench, out)


def _race_models(bench: Bench, plain: Plain, out: Path, batches: int) -> None:
    """The peer's pixels are ready on its device. prep reads and decodes its own."""
    pixels, whole = list(islice(plain.batches(out), batches)), Selection(out)
    some = whole.only(np.arange(batches * BATCH))
    encoder = load_encoder(MODEL, whole, ModelOptions(batch_size=BATCH), Progress(False), texts=False)
    encoder.hasten(whole, frames=True, captions=None)

    def ours() -> None:
        encoder._forget()
        for shard in some.shards:
            list(encoder.views(some, shard))

    next(encoder.views(some, some.shards[0]))
    contenders = {
        f"prep, in {encoder.precision}": ours,
        "transformers": lambda: list(map(plain.embed, pixels)),
    }
    bench.race(f"SigLIP on {encoder.device.type}", contenders, items=len(some), unit="pictures", target=3)


def _race_commands(bench: Bench, out: Path) -> None:
    theirs = bench.scratch / "plain.npy"

    def timed(finished: commands.Finished) -> Timing:
        return Timing(finished.seconds, finished.own_mb)

    def ours() -> Timing:
        shutil.rmtree(out / "annotations", ignore_errors=True)
        return timed(commands.prep("embed", out, "--model", MODEL, "--batch-size", max(BATCH, 16)))

    script = sys.executable, "-m", "benchmarks.plain_embed", MODEL, out, theirs
    contenders = {"prep embed": ours, "a transformers script": lambda: timed(commands.execute(*script))}
    count = len(reader := Selection(out))
    title = f"The whole of prep embed, on {count} pictures"
    bench.race(title, contenders, items=count, unit="pictures", target=2, rounds=1)
    cosines = (np.concatenate(list(embeddings(reader)[1])) * np.load(theirs)).sum(1)
    figure = f"{cosines.mean():.5f} on average and {cosines.min():.5f} at worst"
    precision = find_embeddings(reader)[1]["precision"]
    bench.note(f"The cosine of prep's {precision} to the script's float32 (target 0.995)", figure)


def _dataset(bench: Bench, out: Path, count: int) -> None:
    """Every clip in turn gives its next frame, shifted in case it stands still."""
    each, rows = -(-count // len(bench.videos)), []
    for path in bench.videos:
        with av.open(path) as video:
            frames = [
                one.to_ndarray(format="rgb24", width=224, height=224)
                for one in islice(video.decode(video=0), each)
            ]
        rows += [(at, np.roll(frames[at % len(frames)], at, 1)) for at in range(each)]
    (folder := bench.scratch / "pictures").mkdir()
    for number, (_, pixels) in enumerate(sorted(rows, key=lambda row: row[0])[:count]):
        Image.fromarray(pixels).save(folder / f"{number}.jpg", quality=95)
    build_dataset([{"image": str(folder / f"{number}.jpg"), "caption": "a"} for number in range(count)], out)
