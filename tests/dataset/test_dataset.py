import hashlib
import io
import json
import pickle
import random
import tarfile

import numpy as np
import pytest

from prep.dataset.reader import Selection
from prep.dataset.sample import to_npy
from prep.dataset.tar import archive_end, pack_sample, split_sample
from prep.dataset.writer import ShardWriter
from prep.errors import DatasetError, Reason, UsageError
from prep.manifest.rows import Rejection
from prep.media.store import Store
from prep.recipe import Recipe
from tests.dataset.synthetic import table_row, write_dataset

SAMPLES = [{"000.jpg": random.Random(n).randbytes(n * 256), "txt": f"кот {n}".encode()} for n in range(5)]
RECIPE = Recipe(frames=8, shard_size=2)


def test_a_packed_sample_is_what_tarfile_writes():
    expected = io.BytesIO()
    members = {"000.jpg": b"\xff" * 513, "frames.npy": b"a" * 1024, "txt": b""}
    with tarfile.open(fileobj=expected, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for suffix, data in members.items():
            header = tarfile.TarInfo(f"000000007_0000.{suffix}")
            header.size, header.mode = len(data), 0o444
            tar.addfile(header, io.BytesIO(data))
    packed = pack_sample("000000007_0000", members)
    assert packed + archive_end(len(packed)) == expected.getvalue()
    assert split_sample(packed) == members


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float16])
def test_an_array_is_stored_as_numpy_saves_it(dtype):
    array = np.arange(120).astype(dtype).reshape(1, 10, 4, 3).swapaxes(1, 2)
    np.save(expected := io.BytesIO(), np.ascontiguousarray(array))
    assert to_npy(array) == expected.getvalue()


@pytest.mark.parametrize("scheme", ["", "file://", "memory://"])
def test_a_dataset_reads_back(tmp_path, scheme):
    rejections = [Rejection(5, "b\udcffd.mp4", None, 2.0, Reason.MISSING, "нет\u2028файла")]
    out = f"{scheme}{tmp_path}/it's [out]"
    write_dataset(out, SAMPLES, RECIPE, files={"config.json": b"{}"}, rejections=rejections)
    reader = pickle.loads(pickle.dumps(Selection(out)))
    shards = reader.info.shards
    assert [reader.sample(number).members for number in range(5)] == SAMPLES
    for read in (reader.samples, reader.scan):
        assert [sample.members for shard in shards for sample in read(shard, range(shard.samples))] == SAMPLES
    assert [row for shard in shards for row in reader.table(shard)] == [table_row(n) for n in range(5)]
    assert list(reader.rejections()) == rejections
    assert reader.pretrained_files() == {"config.json": b"{}"}
    assert reader.info.recipe == RECIPE
    assert reader.info.counts.reasons == {"missing": 1}
    assert shards[2].sha256 == hashlib.sha256(reader.store.read("shards/000002.tar")).hexdigest()
    assert json.loads(reader.store.read("shards/sizes.json")) == {
        "000000.tar": 2,
        "000001.tar": 2,
        "000002.tar": 1,
    }


def test_a_damaged_sample_is_named_and_its_neighbour_still_reads(tmp_path):
    write_dataset(tmp_path, SAMPLES, RECIPE)
    tar = tmp_path / "shards/000001.tar"
    tar.write_bytes(tar.read_bytes().replace("кот 3".encode(), "кит 3".encode()))
    reader = Selection(tmp_path)
    assert reader.sample(2).members == SAMPLES[2]
    with pytest.raises(DatasetError, match=r"000001\.tar is damaged: sample 000000003_0000"):
        reader.sample(3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is damaged"),
        ("[]", "no format_version"),
        ('{"format_version": 4}', "format version 4"),
        ('{"format_version": 1}', "recipe: Field required"),
        ('{"format_version": 1, "recipe": {"size": 0}}', "recipe.size: .* greater than 0"),
    ],
)
def test_a_bad_dataset_json_is_explained(tmp_path, text, message):
    (tmp_path / "dataset.json").write_text(text)
    with pytest.raises(DatasetError, match=message):
        Selection(tmp_path)


def test_another_folder_is_not_a_dataset(tmp_path):
    with pytest.raises(UsageError, match="not a dataset"):
        Selection(tmp_path)


def test_an_unfinished_shard_leaves_no_file(tmp_path):
    with ShardWriter(Store(tmp_path), 0) as writer:
        writer.add(pack_sample("k", SAMPLES[1]), table_row(0))
        assert not list(tmp_path.rglob("*.tar"))
    assert not list((tmp_path / "shards").iterdir())
