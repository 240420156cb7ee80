"""Samples as a trainer will see them: frames, captions and tokens read back from the shards."""

import base64
import io
import math
from bisect import bisect_right
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image

from prep.columns.captions import OWN
from prep.columns.sources import NUMBER
from prep.columns.table import SampleTable
from prep.dataset.caption_lists import CAPTIONS

_STILL, _FRAME = 176, 112  # pixels a side; whole JPEG blocks, so that frames do not bleed into each other
_MOST_CAPTIONS = 10


class Caption(NamedTuple):
    text: str
    column: str
    scores: dict[str, float]  # by the annotation's name
    decoded: str | None = None  # its stored tokens


class Card(NamedTuple):
    key: str
    about: dict[str, Any]
    picture: str  # a data URL
    captions: list[Caption]
    more: int  # captions that are not shown
    values: list[tuple[str, str]]  # of some columns


class Cards:
    """Those with these `numbers` come with their values in these `columns`."""

    def __init__(self, table: SampleTable, numbers: list[int], columns: list[str]) -> None:
        self._reader, rising = table.reader, np.unique(np.array(numbers, int))
        others = [name for name in columns if name not in ("key", "source", OWN)]
        self._cells = {row.pop(NUMBER): row for row in table.arrow([NUMBER, *others], rising).to_pylist()}
        self._scores = [one.annotation for one in table.annotations if one.origin.get("kind") == "score"]
        self._scored = lru_cache(4)(self._read_scores)

    def of(self, number: int, frames: int) -> Card:
        reader = self._reader
        about = (sample := reader.sample(number)).description()
        decoded = map(reader.tokenizer.decode, sample.tokens(reader.recipe.context_length))
        own = zip(about["captions"][:_MOST_CAPTIONS], decoded, strict=False)
        captions = [Caption(text, OWN, {}, tokens) for text, tokens in own]
        which = bisect_right(reader.starts, number) - 1
        for name, column in self._scored(which).items():
            for one in column[number - reader.starts[which]].as_py() or ():
                same = [known for known in captions if known[:2] == (one["text"], one["column"])]
                if not same and one["column"] != OWN and len(captions) < 2 * _MOST_CAPTIONS:
                    captions += (same := [Caption(one["text"], one["column"], {})])
                for caption in same if one["score"] is not None else ():
                    caption.scores[name] = one["score"]

        stored = len(about["timestamps"]) if about["fps"] else 1
        shown = np.linspace(0, stored - 1, min(stored, frames)).round().astype(int).tolist()
        picture = _mosaic(reader.payload.pictures(sample, shown), across=2 if frames <= 4 else 4)
        cells = self._cells.get(number, {}).items()
        values = [(name, readable(cell)) for name, cell in cells if cell is not None]
        return Card(sample.key, about, picture, captions, len(about["captions"][_MOST_CAPTIONS:]), values)

    def _read_scores(self, which: int) -> dict[str, pa.ChunkedArray]:
        """A release stored only each sample's mean."""
        found = {one.name: one.read(self._reader.shards[which], [CAPTIONS]) for one in self._scores}
        return {name: one[1][CAPTIONS] for name, one in found.items() if one and one[1].num_columns > 1}


def readable(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 or abs(value) >= 1e15 else f"{value:.0f}"
    return str(value)


def _mosaic(pixels: np.ndarray, across: int) -> str:
    count, height, width = pixels.shape[:3]
    across, scale = min(across, count), (_STILL if count == 1 else _FRAME) / max(height, width)
    width, height = (max(round(side * scale), 1) for side in (width, height))
    sheet = Image.new("RGB", (across * width, math.ceil(count / across) * height), "gray")
    for place, frame in enumerate(pixels):
        small = Image.fromarray(frame).resize((width, height), Image.Resampling.BICUBIC)
        sheet.paste(small, (place % across * width, place // across * height))
    sheet.save(file := io.BytesIO(), "JPEG", quality=70, optimize=True)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
