"""A small dataset's rows, and annotations with chosen values."""

import numpy as np
import pyarrow as pa

from prep.curate.select import select_dataset
from prep.dataset.annotations import Annotation
from prep.dataset.embeddings import vector_column
from prep.dataset.reader import Selection
from tests.built import samples

TINY = {"size": 64, "frames": 1, "shard_size": 3, "workers": 1}
HEADER = ("image", "caption", "aesthetic score", "id", "label", "views", "Width", "safe", "taken", "title")
ROWS = [
    ("0.png", "zero", "4", "12", "cat", "10", "1", "True", "2020-01-02", "Null"),
    ("1.png", "one", "10", "13", "dog", "9", "2", "False", "2021-03-04", "Eins"),
    ("2.png", "two", "5", "14", "cat", "", "3", "True", "2021-05-06", ""),
    ("3.png", "three", "5.5", "15", "cat", "100", "4", "true", "2022-01-01", "Drei"),
    ("4.png", "four", "nan", "007", "dog", "NA", "5", "", "", "Vier"),
    ("5.png", "five", "6e0", "17", "bird", "-3", "6", "False", "2023-01-01", "Fünf"),
    ("1-small.png", "six", "7", "18", "cat", "2", "7", "True", "2023-02-02", "Sechs"),
    ("7.png", "seven", "1", "19", "dog", "2", "8", "True", "2023-03-03", "Sieben"),
    ("0.png", "zero again", "9", "20", "fish", "0", "9", "False", "2024-01-01", "Wieder null"),
    ("absent.png", "nine", "9", "21", "cat", "0", "9", "False", "2024-01-01", "Neun"),
]


def annotate(out, name, origin, values, shards=slice(None)):
    reader = Selection(out)
    for shard, start in list(zip(reader.shards, reader.starts, strict=False))[shards]:
        keys, cells = [row.key for row in reader.table(shard)], values[start : start + shard.samples]
        column = vector_column(cells) if origin["kind"] == "embedding" else cells
        Annotation(reader.store, name).write(shard, origin, pa.table({"key": keys, name: column}))


def score(out, values, shards=slice(None)):
    annotate(out, "score", {"kind": "score", "model": "a/clip"}, values, shards)


def embed(out, degrees, model="a/model"):
    """Each sample's vector has its angle in one plane."""
    angles = np.radians(degrees)
    vectors = np.stack([np.cos(angles), np.sin(angles), 0 * angles], axis=1).astype(np.float32)
    annotate(out, model.replace("/", "_"), {"kind": "embedding", "model": model}, vectors)


def rows(out):
    return [sample["rows"][0] for sample in samples(out)]


def kept(out, **options):
    """The first rows of the samples that a selection keeps."""
    new = out.with_name(f"new-{len(list(out.parent.iterdir()))}")
    select_dataset(out, new, **options)
    return rows(new)
