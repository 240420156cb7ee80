"""`prep embed` against the bare model, which is given pixels that are ready on its device.

The models have the sizes of CLIP ViT-B/32 and DINOv2 ViT-S/14, and random weights. They are the quickest of
their families, so preparing frames weighs the most. Loading the model is not timed on either side.
"""

import dataclasses
import math
import shutil
from pathlib import Path
from timeit import timeit

import torch
import transformers as hf

from benchmarks.commands import build, copies
from benchmarks.harness import Bench
from prep import Processor
from prep.annotate.embed import embedder
from prep.annotate.models import choose_device, inference
from prep.annotate.options import EmbedOptions
from prep.annotate.run import annotate_dataset
from prep.dataset.reader import Selection
from prep.progress import Progress

FRAMES = 8
MOST_SAMPLES = 1000  # one shard


def run(bench: Bench) -> None:
    clip, dino = bench.scratch / "clip", bench.scratch / "dinov2"
    hf.CLIPModel(hf.CLIPConfig()).save_pretrained(clip)
    Processor().save_pretrained(clip)
    hf.Dinov2Model(hf.Dinov2Config(hidden_size=384, num_attention_heads=6)).save_pretrained(dino)
    hf.BitImageProcessor(size={"shortest_edge": 256}).save_pretrained(dino)
    on_gpu = choose_device(None).type == "cuda"
    for title, folder in (("CLIP ViT-B/32", clip), ("DINOv2 ViT-S/14", dino)):
        for precision in ["float32"] + ["bfloat16"] * on_gpu:
            _race(bench, title, folder, EmbedOptions(batch_size=16 if on_gpu else 2, precision=precision))


def _race(bench: Bench, title: str, folder: Path, options: EmbedOptions) -> None:
    device, dtype = choose_device(None), getattr(torch, options.precision)
    model = hf.AutoModel.from_pretrained(folder, dtype=dtype).to(device)
    pixels = torch.randn(options.batch_size * FRAMES, 3, 224, 224).to(device, dtype)

    def bare(batches: int) -> None:
        with inference(device):
            for _ in range(batches):
                output = getattr(model, "get_image_features", model)(pixel_values=pixels).pooler_output
        output.cpu()

    bare(1)
    batches = math.ceil(bench.seconds / timeit(lambda: bare(1), number=1))
    count = min(batches, MOST_SAMPLES // options.batch_size) * options.batch_size
    reader = _dataset(bench, count)
    annotator = embedder(reader, folder, options, Progress(False))
    work = annotator.load(reader, options)
    next(work(reader.shards[0]))
    loaded = dataclasses.replace(annotator, load=lambda *_: work)

    def ours() -> None:
        shutil.rmtree(reader.store.url("annotations"), ignore_errors=True)
        assert annotate_dataset(reader, loaded, options, Progress(False)).annotated == count

    contenders = {"prep embed": ours, "the bare model": lambda: bare(count // options.batch_size)}
    title = f"Embedding, {title}, {options.precision} on {device.type}, batches of {options.batch_size}"
    bench.race(title, contenders, items=count, unit="clips", target=0.9)


def _dataset(bench: Bench, count: int) -> Selection:
    """The default recipe's JPEG frames. They cost the same whichever source they came from."""
    rows = [(video, "a clip", 0, 1) for video in sorted(bench.videos, key=lambda one: one.stat().st_size)[:8]]
    manifest = copies(bench.scratch / f"{count}.csv", rows, math.ceil(count / len(rows)))
    build(manifest, "--limit", count)
    return Selection(manifest.with_suffix(".out"))
