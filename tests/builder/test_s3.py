import random

import pytest
import torch

from prep import Loader, Processor, build_dataset, stream
from prep.media import store
from prep.media.locations import filesystem
from prep.media.store import Store
from tests.built import SMALL, SMALL_FLAGS, numbers, reasons, samples, write_manifest
from tests.commands import prep_here
from tests.media_access.readers import readers


@pytest.fixture(scope="module")
def remote(s3):
    build_dataset("s3://data/in/spans.csv", "s3://data/out", shard_size=4, **SMALL)
    return "s3://data/out"


def test_from_a_bucket_to_a_bucket_gives_the_shards_of_a_local_build(s3, remote, unbroken, tmp_path):
    s3.get(f"{remote}/", str(tmp_path), recursive=True)
    assert samples(tmp_path) == samples(unbroken)
    assert reasons(tmp_path) == reasons(unbroken)


def test_training_reads_from_the_bucket(remote, unbroken):
    loaders = (Loader(out, batch_size=6, num_workers=2) for out in (remote, unbroken))
    for there, here in zip(*loaders, strict=True):
        assert there["keys"] == here["keys"]
        assert torch.equal(there["pixel_values"], here["pixel_values"])
    assert sum(1 for _ in stream(remote)) == 36
    there, here = (Processor.from_pretrained(out)(text=["a dog"])["input_ids"] for out in (remote, unbroken))
    assert torch.equal(there, here)


def test_a_shard_without_a_receipt_or_with_damage_is_built_again(s3, remote, unbroken):
    s3.rm(f"{remote}/receipts/000001.json")
    s3.pipe(f"{remote}/shards/000002.tar", bytes(s3.size(f"{remote}/shards/000002.tar")))
    assert "000002.tar is damaged" in prep_here("verify", remote, status=1)
    assert "Built 8 clips" in prep_here(
        "build", "s3://data/in/spans.csv", remote, *SMALL_FLAGS, "--shard-size", 4
    )
    assert s3.cat(f"{remote}/shards/000002.tar") == (unbroken / "shards/000002.tar").read_bytes()


def test_a_folder_in_a_bucket_is_a_source(s3, tmp_path):
    s3.pipe({"data/folder/a.mp4": s3.cat("data/in/1.mp4"), "data/folder/a.txt": b"one"})
    build_dataset("s3://data/folder", tmp_path, **SMALL)
    assert [sample["captions"] for sample in samples(tmp_path)] == [["one"]]


def test_a_missing_bucket_gives_one_line(s3, tmp_path):
    printed = prep_here("build", "s3://absent/spans.csv", tmp_path, status=2)
    assert (printed.count("\n"), "s3://absent/spans.csv" in printed) == (1, True)


def test_a_file_takes_one_request_and_the_pool_fits_the_threads(calls, videos):
    bucket, video = Store("s3://data"), (videos / "1.mp4").read_bytes()
    assert bucket.read("in/1.mp4") == bucket.fetch("in/1.mp4") == b"".join(bucket.chunks("in/1.mp4", 999))
    assert bucket.read_range("in/1.mp4", 5, 10**9) == video[5:]
    bucket.write("empty", b"")
    assert [name for name, *_ in calls] == ["get_object"] * 4 + ["put_object"]
    assert bucket.fetch("empty") == bucket.read_range("in/1.mp4", 10**9, 5) == b""
    assert filesystem("s3://data")[0].s3.meta.config.max_pool_connections >= 32


def test_readers_fetch_each_byte_about_once(calls, s3, remote, unbroken, tmp_path):
    size = sum(file.stat().st_size for file in (unbroken / "shards").glob("*.tar"))
    for name, read in readers(remote, tmp_path).items():
        calls.clear()
        read()
        assert 0.5 * size < sum(got for _, key, got in calls if key and key.endswith(".tar")) <= size, name
        assert not any(call == "head_object" and key.endswith((".tar", ".npy")) for call, key, _ in calls), (
            name
        )


def test_a_failed_upload_in_parts_is_aborted(s3, calls, monkeypatch):
    monkeypatch.setattr(store, "_WHOLE", 10)
    data = random.Random(0).randbytes(1000)
    Store("s3://data").write("large", data)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="s3://data/large"):
        patch.setattr("s3fs.S3File.commit", lambda _: 1 / 0)
        Store("s3://data").write("large", data[::-1])
    assert [name for name, *_ in calls[-2:]] == ["upload_part", "abort_multipart_upload"]
    assert s3.list_multipart_uploads("data") == []
    assert s3.cat("data/large") == data


def test_media_that_is_cut_is_fetched_once(calls, tmp_path, monkeypatch):
    source = write_manifest(tmp_path / "m.csv", [("s3://data/in/1.mp4", "a"), ("s3://data/in/2.mp4", "b")])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")  # so that no worker can fetch anything
    build_dataset(source, tmp_path / "out", cut="scenes", **SMALL)
    assert sorted(key for name, key, _ in calls if name == "get_object") == ["in/1.mp4", "in/2.mp4"]
    assert {(one["rows"][0], numbers(one)[0] // 100) for one in samples(tmp_path / "out")} == {(0, 1), (1, 2)}
