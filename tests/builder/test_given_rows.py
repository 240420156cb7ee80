"""Rows that a program hands to `build_dataset`."""

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

from prep import UsageError, build_dataset
from tests.built import SMALL, frames, numbers, reasons, samples
from tests.media import paint


def test_tables_and_datasets(videos, tmp_path):
    rows = [
        {"video": {"bytes": (videos / f"{n}.mp4").read_bytes(), "path": None}, "text": f"clip {n}"}
        for n in range(4)
    ]
    sources = [
        pd.DataFrame({"video": [videos / "0.mp4", None], "text": ["clip 0", pd.NA], "at": pd.Timestamp(0)}),
        pa.Table.from_pylist(rows[1:2]),
        datasets.Dataset.from_list(rows).cast_column("video", datasets.Video()).select([3, 2]),
    ]
    for source in sources:
        build_dataset(source, tmp_path, append=True, **SMALL)
    found = [(sample["captions"], numbers(sample)[0] // 100) for sample in samples(tmp_path)]
    assert found == [([f"clip {n}"], n) for n in (0, 1, 3, 2)]
    assert reasons(tmp_path) == {1: "malformed_row"}


def test_a_generator_resumes_only_with_the_same_rows(tmp_path):
    pictures = [paint(n, 64, 64) for n in range(4)]
    for n in range(3):
        Image.fromarray(pictures[n]).save(tmp_path / f"{n}.png")

    def rows(last):
        cells = [
            tmp_path / "0.png",
            (tmp_path / "1.png").read_bytes(),
            Image.open(tmp_path / "2.png"),
            Image.fromarray(last),
        ]
        yield from ({"image": cell, "caption": "a picture", "score": np.float32(0.5)} for cell in cells)
        yield "not a row"

    flags, out = {"size": 64, "storage": "uint8", "shard_size": 2}, tmp_path / "out"
    assert build_dataset(rows(pictures[3]), out, part="0/2", **flags).built == 2
    with pytest.raises(UsageError, match="has other content"):
        build_dataset(rows(paint(9, 64, 64)), out, **flags)
    assert build_dataset(rows(pictures[3]), out, **flags).built == 2
    np.testing.assert_array_equal([frames(sample) for sample in samples(out)], np.array(pictures)[:, None])
    assert samples(out)[0]["extra"] == ['{"score": 0.5}'] and reasons(out) == {4: "malformed_row"}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "no rows"),
        (7, "iterable of dicts"),
        ([{"image": b"", "words": "a"}], "no caption column.*'image', 'words'"),
        (datasets.DatasetDict(train=None), r"source\['train'\]"),
    ],
)
def test_what_is_no_source(source, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        build_dataset(source, tmp_path)


@pytest.mark.parametrize("is_opened", [False, True])
def test_a_generator_may_reuse_or_close_what_it_gave(is_opened, tmp_path):
    def rows():
        row, picture = {}, Image.new("L", (64, 64))
        for grey in (50, 200):
            picture.paste(grey, (0, 0, 64, 64))
            picture.save(tmp_path / "a.png")
            with Image.open(tmp_path / "a.png") as opened:
                row.update(image=opened if is_opened else picture, caption=str(grey))
                yield row
        yield {"image": opened, "caption": "closed"}

    build_dataset(rows(), tmp_path / "out", size=64)
    found = [(one["captions"], frames(one).mean()) for one in samples(tmp_path / "out")]
    assert found == [(["50"], 50), (["200"], 200)]
