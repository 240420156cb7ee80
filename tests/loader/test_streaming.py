import os
import pickle
import shutil

import pytest
import torch
import webdataset
from torch.utils.data import DataLoader

import prep
from tests.loader.numbered import flip_a_bit, numbers, write_numbered


def order(items):
    return [int(item["input_ids"][0]) for item in items]


def test_items_are_the_datasets(stored, monkeypatch):
    monkeypatch.setattr("prep.dataset.reader._CHUNK", 3000)  # so that samples straddle chunks
    options = {"seed": 1, "crop": 40, "flip": True}
    stream, dataset = prep.stream(stored["jpeg"], **options), prep.Dataset(stored["jpeg"], **options)
    stream.set_epoch(0)
    dataset.set_epoch(0)
    assert isinstance(stream, webdataset.DataPipeline)
    assert sorted(order(stream)) == list(range(23))
    for item in stream:
        wanted = dataset[item["input_ids"][0]]
        assert item["keys"] == wanted["keys"]
        assert all(torch.equal(item[name], wanted[name]) for name in ("pixel_values", "input_ids"))


def test_order_follows_seed_and_epoch(out):
    stream = prep.stream(out)
    copy, first = pickle.loads(pickle.dumps(stream)), order(stream)
    assert order(copy) == first
    assert len({n // 5 for n in first[:5]}) > 1
    assert order(prep.stream(out, seed=1)) != first
    stream.set_epoch(1)
    assert order(stream) != first
    assert order(prep.stream(out, evaluate=True)) == list(range(23))


@pytest.mark.parametrize(
    ("shard_size", "buffer"), [(1, 1), (12, 12)], ids=["the shards alone", "the buffer alone"]
)
def test_both_shuffles_follow_seed_and_epoch(tmp_path, shard_size, buffer):
    write_numbered(tmp_path, 12, shard_size=shard_size)
    orders = set()
    for seed, epoch in [(0, 0), (0, 1), (1, 0)]:
        stream = prep.stream(tmp_path, seed=seed, shuffle_buffer=buffer)
        stream.set_epoch(epoch)
        orders.add(tuple(order(stream)))
    assert len(orders) == 3


@pytest.mark.parametrize("shard_size", [4, 99])
def test_ranks_take_equal_steps_and_share_no_sample(tmp_path, shard_size):
    write_numbered(tmp_path, 23, shard_size=shard_size)
    streams = [prep.stream(tmp_path, rank=rank, world_size=3) for rank in range(3)]
    ranks = [numbers(DataLoader(stream, 3, num_workers=2)) for stream in streams]
    assert [list(map(len, batches)) for batches in ranks] == [[3, 3, 1]] * 3
    assert len({n for batches in ranks for batch in batches for n in batch}) == 3 * len(streams[0]) == 21
    evaluated = [order(prep.stream(tmp_path, rank=rank, world_size=3, evaluate=True)) for rank in range(3)]
    assert [n for part in evaluated for n in part] == list(range(23))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda out: flip_a_bit(out, 1, 2), r"000001\.tar is damaged: sample 000000007_0000 does not match"),
        (lambda out: os.truncate(out / "shards/000001.tar", 40_000), "sample 000000006_0000 is cut short"),
        (lambda out: os.remove(out / "shards/000001.tar"), r"cannot read .*000001\.tar"),
    ],
)
@pytest.mark.parametrize("read", [prep.stream, prep.Dataset])
def test_damage_is_named(out, tmp_path, read, damage, message):
    damage(shutil.copytree(out, tmp_path / "copy"))
    with pytest.raises(prep.DatasetError, match=message):
        list(read(tmp_path / "copy"))
