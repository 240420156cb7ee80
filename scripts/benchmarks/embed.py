"""`prep embed` against the bare model in float32, which is given pixels that are ready on its device.

The models have the sizes of CLIP ViT-B/32 and DINOv2 ViT-S/14, and random weights. They are the quickest of
their families, so preparing frames weighs the most. Loading the model is not timed on either side. No two
frames are the same, as prep would embed those once.
"""

import dataclasses
import math
import shutil
from pathlib import Path
from timeit import timeit

import av
import numpy as np
import torch
import transformers as hf
from PIL import Image

from benchmarks.commands import build
from benchmarks.harness import Bench, Timing
from prep import Processor
from prep.annotate.embed import embedder
from prep.annotate.models import choose_device, has_bfloat16, inference
from prep.annotate.options import EmbedOptions
from prep.annotate.run import annotate_dataset
from prep.dataset.reader import Selection
from prep.progress import Progress

MOST_FRAMES = 8000


def run(bench: Bench) -> None:
    clip, dino = bench.scratch / "clip", bench.scratch / "dinov2"
    hf.CLIPModel(hf.CLIPConfig()).save_pretrained(clip)
    Processor().save_pretrained(clip)
    hf.Dinov2Model(hf.Dinov2Config(hidden_size=384, num_attention_heads=6)).save_pretrained(dino)
    hf.BitImageProcessor(size={"shortest_edge": 256}).save_pretrained(dino)
    for title, folder in (("CLIP ViT-B/32", clip), ("DINOv2 ViT-S/14", dino)):
        _race(bench, title, folder)


def _race(bench: Bench, title: str, folder: Path) -> None:
    device = choose_device(None)
    options = EmbedOptions(batch_size=128 if device.type == "cuda" else 16)
    model = hf.AutoModel.from_pretrained(folder, dtype=torch.float32).to(device)
    pixels = torch.randn(options.batch_size, 3, 224, 224).to(device)

    def bare(batches: int) -> None:
        with inference(device):
            for _ in range(batches):
                output = getattr(model, "get_image_features", model)(pixel_values=pixels).pooler_output
        output.cpu()

    bare(1)
    batches = math.ceil(bench.seconds / timeit(lambda: bare(1), number=1))
    count = min(batches, MOST_FRAMES // options.batch_size) * options.batch_size
    reader = _dataset(bench, count)
    annotator = embedder(reader, folder, options, Progress(False))

    def ours() -> Timing:
        """A model that is loaded anew remembers no frame."""
        shutil.rmtree(reader.store.url("annotations"), ignore_errors=True)
        work = annotator.load(reader, options)
        loaded = dataclasses.replace(annotator, load=lambda *_: work)
        return Timing(timeit(lambda: annotate_dataset(reader, loaded, options, Progress(False)), number=1))

    ours()
    contenders = {"prep embed": ours, "the bare model in float32": lambda: bare(count // options.batch_size)}
    title = f"Embedding, {title}, on {device.type} {'with' if has_bfloat16(device) else 'without'} bfloat16"
    bench.race(title, contenders, items=count, unit="frames", target=3)


def _dataset(bench: Bench, count: int) -> Selection:
    """The default recipe's JPEG frames: one of a video's, shifted by another distance each time."""
    (folder := bench.scratch / f"photos-{count}").mkdir(exist_ok=True)
    with av.open(bench.videos[0]) as video:
        frame = next(video.decode(video=0)).to_ndarray(format="rgb24", width=224, height=224)
    for number in range(count):
        Image.fromarray(np.roll(frame, divmod(number, 224), (0, 1))).save(folder / f"{number}.jpg")
    (manifest := folder / "photos.csv").write_text(
        "image,caption\n" + "".join(f"{n}.jpg,a\n" for n in range(count))
    )
    build(manifest)
    return Selection(manifest.with_suffix(".out"))
