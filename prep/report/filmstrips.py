"""A seeded few samples as a trainer will see them: frames and tokens read back from the shards."""

import base64
import io
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from prep.curate.table import SampleTable
from prep.dataset.reader import DatasetReader
from prep.text.pretrained import load_pretrained

_SIDE, _GAP = 125, 3  # their sum keeps each frame in JPEG blocks of its own
_MOST_FRAMES = 8
_MOST_CAPTIONS = 3


class Filmstrip(NamedTuple):
    key: str
    description: dict[str, Any]
    picture: str  # a data URL
    texts: list[tuple[str, str]]  # a caption, and what its stored tokens decode to
    score: float | None


def filmstrips(reader: DatasetReader, table: SampleTable, count: int, seed: int) -> Iterator[Filmstrip]:
    recipe = reader.recipe
    _, tokenizer = load_pretrained(recipe.replace(tokenizer=reader.store.root))
    for number in sorted(random.Random(seed).sample(range(len(reader)), min(count, len(reader)))):
        sample = reader.sample(number)
        about = sample.description()
        tokens = sample.tokens(recipe.context_length)[:_MOST_CAPTIONS]
        texts = list(zip(about["captions"], map(tokenizer.decode, tokens), strict=False))
        score = None
        if "score" in [one.name for one in table.columns(manifest=False)]:
            (score,) = table.query("SELECT score FROM samples WHERE number = ?", number).fetchone()
        yield Filmstrip(sample.key, about, _picture(reader.payload.pictures(sample)), texts, score)


def _picture(pixels: np.ndarray) -> str:
    shown = np.linspace(0, len(pixels) - 1, min(len(pixels), _MOST_FRAMES)).round().astype(int)
    small = [Image.fromarray(pixels[at]).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC) for at in shown]
    file = io.BytesIO()
    spaced = [
        np.pad(frame, ((0, 0), (0, _GAP), (0, 0)), constant_values=255) for frame in map(np.asarray, small)
    ]
    Image.fromarray(np.hstack(spaced)).save(file, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
