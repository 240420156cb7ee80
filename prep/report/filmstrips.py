"""Samples as a trainer will see them: frames and tokens read back from the shards."""

import base64
import io
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from prep.curate.table import NUMBER, SampleTable
from prep.text.pretrained import load_pretrained

_SIDE, _GAP = 125, 3  # their sum keeps each square frame in JPEG blocks of its own
_MOST_CAPTIONS = 3


class Filmstrip(NamedTuple):
    key: str
    description: dict[str, Any]
    picture: str  # a data URL
    texts: list[tuple[str, str]]  # a caption, and what its stored tokens decode to
    values: list[tuple[str, str]]  # of some columns


class Filmstrips:
    """Those with these `numbers` come with their values in these `columns`."""

    def __init__(self, table: SampleTable, numbers: list[int], columns: list[str]) -> None:
        self._reader, rising = table.reader, np.unique(np.array(numbers, int))
        others = [name for name in columns if name not in ("key", "source", "caption")]
        self._cells = {row.pop(NUMBER): row for row in table.arrow([NUMBER, *others], rising).to_pylist()}
        _, self._tokenizer = load_pretrained(table.reader.recipe.replace(tokenizer=table.reader.store.root))

    def of(self, number: int, frames: int) -> Filmstrip:
        sample = self._reader.sample(number)
        about = sample.description()
        tokens = sample.tokens(self._reader.recipe.context_length)[:_MOST_CAPTIONS]
        texts = list(zip(about["captions"], map(self._tokenizer.decode, tokens), strict=False))
        values = [
            (name, readable(cell)) for name, cell in self._cells.get(number, {}).items() if cell is not None
        ]
        stored = len(about["timestamps"])
        shown = np.linspace(0, stored - 1, min(stored, frames)).round().astype(int).tolist()
        return Filmstrip(
            sample.key, about, _picture(self._reader.payload.pictures(sample, shown)), texts, values
        )


def readable(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 or abs(value) >= 1e15 else f"{value:.0f}"
    return str(value)


def _picture(pixels: np.ndarray) -> str:
    height, width = pixels.shape[1:3]
    size = max(round(_SIDE * min(width / height, 4)), 1), _SIDE
    small = [Image.fromarray(frame).resize(size, Image.Resampling.BICUBIC) for frame in pixels]
    file = io.BytesIO()
    spaced = [
        np.pad(frame, ((0, 0), (0, _GAP), (0, 0)), constant_values=255) for frame in map(np.asarray, small)
    ]
    Image.fromarray(np.hstack(spaced)).save(file, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
