"""Finding stored embeddings. They are written here by hand, with no model."""

import numpy as np
import pyarrow as pa
import pytest

from prep import DatasetError, Recipe, UsageError
from prep.dataset.annotations import Annotation
from prep.dataset.embeddings import embeddings, vector_column
from prep.dataset.origin import model_record
from prep.dataset.reader import Selection
from tests.dataset.synthetic import write_dataset

VECTORS = np.eye(5, dtype=np.float32)


@pytest.fixture
def reader(tmp_path):
    write_dataset(tmp_path / "out", [{"txt": b"a"}] * 5, Recipe(frames=1, shard_size=3))
    return Selection(tmp_path / "out")


def store(reader, name, record, vectors=VECTORS, shards=2):
    for shard, start in zip(reader.shards[:shards], reader.starts, strict=False):
        keys = [row.key for row in reader.table(shard)]
        table = pa.table({"key": keys, name: vector_column(vectors[start : start + shard.samples])})
        Annotation(reader.store, name).write(shard, {"kind": "embedding", **record}, table)


def test_embeddings_come_a_shard_at_a_time_from_one_complete_model(reader):
    store(reader, "one", {"model": "a/one"}, shards=1)
    with pytest.raises(UsageError, match="run `prep embed`"):
        embeddings(reader)
    store(reader, "one", {"model": "a/one"})
    name, shards = embeddings(reader)
    assert (name, [part.tolist() for part in shards]) == (
        "a/one",
        [VECTORS[:3].tolist(), VECTORS[3:].tolist()],
    )
    store(reader, "two", {"model": "a/two"}, -VECTORS)
    with pytest.raises(UsageError, match=r"a/one .* a/two .* choose one"):
        embeddings(reader)
    assert np.array_equal(np.concatenate(list(embeddings(reader, "a/two")[1])), -VECTORS)
    store(reader, "two", {"model": "a/three"}, shards=1)
    with pytest.raises(UsageError, match="from a/two, only from a/one"):
        embeddings(reader, "a/two")


def test_a_folder_is_known_by_its_weights(reader, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "model.safetensors").write_bytes(b"first")
    store(reader, "mine", model_record(folder))
    name, _ = embeddings(reader)
    moved = folder.rename(tmp_path / "moved")
    assert embeddings(reader, name)[0] == embeddings(reader, str(moved))[0] == name
    (moved / "model.safetensors").write_bytes(b"other")
    with pytest.raises(UsageError, match="run `prep embed`"):
        embeddings(reader, str(moved))


def test_a_damaged_file_is_named(reader, tmp_path):
    store(reader, "one", {"model": "a/one"})
    file = tmp_path / "out/annotations/one/000001.parquet"
    file.write_bytes(b"PAR1" + bytes(40) + file.read_bytes()[44:])
    with pytest.raises(DatasetError, match=r"000001\.parquet is damaged"):
        list(embeddings(reader)[1])
