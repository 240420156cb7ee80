import gc
import random
import shutil
import threading
from collections import Counter

import numpy as np
import pytest
import torch

import prep
from tests.loader.numbered import (
    CAPTIONS,
    FRAMES,
    SIZE,
    clip,
    flip_a_bit,
    jpeg,
    members,
    npy,
    numbers,
    pixel_values,
    write_numbered,
)
from tests.media import read_number

STORAGES = ["jpeg", "uint8", "float16"]


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("storage", STORAGES)
def test_values_equal_pillow_and_torchvision(stored, storage, workers):
    batches = list(prep.Loader(stored[storage], batch_size=5, num_workers=workers))
    assert len(batches) == 4
    for batch, samples in zip(batches, numbers(batches), strict=True):
        assert batch.keys() == {"pixel_values", "input_ids", "keys", "timestamps"}
        assert batch["input_ids"].dtype == torch.int64
        assert torch.equal(batch["pixel_values"], torch.stack([pixel_values(n, storage) for n in samples]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("storage", STORAGES)
def test_half_precision(stored, storage, dtype):
    batch = next(iter(prep.Loader(stored[storage], 2, evaluate=True, dtype=dtype)))
    assert batch["pixel_values"].dtype == dtype
    assert torch.equal(batch["pixel_values"][1], pixel_values(1, storage).to(dtype))


def test_one_frame_datasets_keep_the_time_axis(tmp_path):
    (batch,) = prep.Loader(write_numbered(tmp_path, 2, "jpeg", frames=1), 2, evaluate=True)
    assert torch.equal(batch["pixel_values"][1], pixel_values(1, "jpeg", frames=1))


def test_batches_that_are_kept_are_never_overwritten(tmp_path):
    loader = prep.Loader(write_numbered(tmp_path, 100, shard_size=100), 10, num_workers=2)
    kept = [(batch["keys"][-1], batch["pixel_values"][-1]) for n, batch in enumerate(loader) if n % 3 == 0]
    assert kept[0][1].untyped_storage().nbytes() > 2**20  # large enough to be recycled
    assert all(torch.equal(pixels, pixel_values(int(key[:9]))) for key, pixels in kept)


def test_order_follows_seed_and_epoch_alone(out, tmp_path):
    loader = prep.Loader(out, 4, seed=5)
    first = numbers(loader)
    assert numbers(prep.Loader(out, 4, seed=5, num_workers=2)) == first
    assert numbers(prep.Loader(write_numbered(tmp_path, 23, shard_size=99), 4, seed=5)) == first
    assert numbers(prep.Loader(out, 4, seed=6)) != first
    assert sum(len({n // 5 for n in batch}) > 1 for batch in first) >= 4  # batches mix shards
    loader.set_epoch(1)
    assert numbers(loader) != first


@pytest.mark.parametrize("evaluate", [False, True])
def test_one_shard_and_three_ranks(tmp_path, evaluate):
    write_numbered(tmp_path, 13, shard_size=13)
    loaders = [
        prep.Loader(tmp_path, 2, rank=r, world_size=3, num_workers=r, evaluate=evaluate) for r in range(3)
    ]
    ranks = [numbers(loader) for loader in loaders]
    assert [len(batches) for batches in ranks] == [len(loaders[0])] * 3 == [2 + evaluate] * 3
    seen = [n for batches in ranks for batch in batches for n in batch]
    assert len(seen) == len(set(seen)) == 12 + evaluate


def test_more_ranks_than_samples_to_evaluate(tmp_path):
    (batch,) = prep.Loader(write_numbered(tmp_path, 1), 2, rank=1, world_size=2, evaluate=True)
    assert batch["pixel_values"].shape == (0, FRAMES, 3, SIZE, SIZE)
    assert batch["keys"] == []


def test_rank_comes_from_torchrun_before_the_group_starts(out, monkeypatch):
    wanted = numbers(prep.Loader(out, 2, rank=1, world_size=4))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert numbers(prep.Loader(out, 2)) == wanted


def test_a_caption_is_drawn_each_epoch(out):
    loader, drawn = prep.Loader(out, 23), Counter()
    for epoch in range(40):
        loader.set_epoch(epoch)
        drawn.update(map(tuple, next(iter(loader))["input_ids"].tolist()))
    assert len(drawn) == 23 * CAPTIONS
    assert max(drawn.values()) < 27
    assert not next(iter(prep.Loader(out, 23, evaluate=True)))["input_ids"][:, 1].any()


@pytest.mark.parametrize("storage", STORAGES)
def test_a_clip_has_one_crop_and_one_flip(stored, storage):
    (batch,) = prep.Loader(stored[storage], 23, crop=SIZE - 2, flip=True)
    found = []
    for sample, pixels in zip(numbers([batch])[0], batch["pixel_values"], strict=True):
        whole = pixel_values(sample, storage)
        (place,) = (
            (top, left, flip)
            for top, left, flip in np.ndindex(3, 3, 2)
            if torch.equal(whole[..., top:, left:][..., : SIZE - 2, : SIZE - 2], pixels.flip([-1] * flip))
        )
        found.append(place)
    assert [set(values) for values in zip(*found, strict=True)] == [{0, 1, 2}, {0, 1, 2}, {0, 1}]


@pytest.mark.parametrize("storage", STORAGES)
def test_a_frame_subset_takes_one_frame_of_each_segment(stored, storage):
    (batch,) = prep.Loader(stored[storage], 23, frames=2)
    clips = zip(numbers([batch])[0], prep.Normalize().inverse(batch["pixel_values"]), strict=True)
    chosen = {tuple(read_number(frame) - 16 * sample for frame in frames) for sample, frames in clips}
    assert chosen == {(0, 2), (0, 3), (1, 2), (1, 3)}


def test_evaluation_takes_the_middle_and_never_flips(out):
    batch = next(iter(prep.Loader(out, 8, evaluate=True, crop=SIZE - 8, flip=True, frames=2)))
    wanted = torch.stack([pixel_values(n)[[1, 3], :, 4:-4, 4:-4] for n in range(8)])
    assert torch.equal(batch["pixel_values"], wanted)


def test_global_random_state_is_left_alone(out):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    list(prep.Loader(out, 4, num_workers=2, crop=8, flip=True))
    list(prep.stream(out, crop=8))
    assert states() == before


@pytest.mark.parametrize("workers", [0, 2])
def test_damage_raises_at_its_own_step_naming_shard_and_key(out, tmp_path, workers):
    shutil.copytree(out, tmp_path, dirs_exist_ok=True)
    flip_a_bit(tmp_path, shard=2, sample=3)
    loader = prep.Loader(tmp_path, 4, evaluate=True, num_workers=workers)
    with pytest.raises(prep.DatasetError, match=r"000002\.tar is damaged: sample 000000013_0000"):
        list(loader)
    assert loader.state_dict()["batches"] == 3


@pytest.mark.parametrize(
    ("storage", "change", "cause"),
    [
        ("jpeg", {"001.jpg": b"no picture"}, "bad JPEG"),
        ("jpeg", {"001.jpg": jpeg(clip(0)[0])[:-200]}, "bad JPEG"),
        ("jpeg", {"001.jpg": jpeg(clip(0)[0, :8])}, "JPEG of 48x8"),
        ("jpeg", {"001.jpg": None}, "no 001.jpg"),
        ("uint8", {"frames.npy": npy(clip(0, 3))}, "3 frames, not 4"),
        ("uint8", {"frames.npy": npy(clip(0))[:-9]}, "bad frames.npy"),
        ("uint8", {"tokens.npy": npy(np.array([None]))}, "bad tokens.npy"),
        ("uint8", {"tokens.npy": b""}, "bad tokens.npy"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_members_that_the_recipe_does_not_make(tmp_path, storage, change, cause):
    def make(*arguments):
        return {name: data for name, data in (members(*arguments) | change).items() if data is not None}

    with pytest.raises(prep.DatasetError, match=f"000000.tar is damaged: sample 000000000_0000 .*{cause}"):
        list(prep.Loader(write_numbered(tmp_path, 1, storage, make=make), 1))


def test_threads_end_when_an_iterator_is_dropped(out):
    before = set(threading.enumerate())
    batches = iter(prep.Loader(out, 2, num_workers=3))
    next(batches)
    started = set(threading.enumerate()) - before
    del batches
    gc.collect()
    for thread in started:
        thread.join(30)
    assert started
    assert not any(thread.is_alive() for thread in started)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size is 0"),
        ({"batch_size": 2.0}, "batch_size is 2.0"),
        ({"batch_size": 24}, "23 samples, fewer than one step"),
        ({"rank": 1}, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, "rank is 2; it must be a whole number from 0 to 1"),
        ({"crop": 49}, "crop is 49; .* from 1 to 48"),
        ({"crop": True}, "crop is True"),
        ({"frames": 5}, "frames is 5; .* from 1 to 4"),
        ({"dtype": torch.uint8}, "dtype is torch.uint8"),
        ({"device": "cuda:99"}, "device 'cuda:99' cannot be used"),
        ({"decode_on_device": True}, "needs jpeg storage"),
    ],
)
def test_mistakes_are_named(out, options, message):
    with pytest.raises(prep.UsageError, match=message):
        prep.Loader(out, **{"batch_size": 2} | options)
