import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, random_split

import prep
from tests.loader.numbered import AUGMENTED, pixel_values


@pytest.mark.parametrize("storage", ["jpeg", "uint8", "float16"])
def test_items(stored, storage):
    dataset = prep.Dataset(stored[storage])
    assert [item["input_ids"][0] for item in dataset] == list(range(23))
    assert dataset[-1]["keys"] == "000000022_0000"
    assert torch.equal(dataset[np.int32(7)]["pixel_values"], pixel_values(7, storage))
    with pytest.raises(IndexError, match="sample -24 is out of range"):
        dataset[-24]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_persistent_workers_follow_the_epoch_and_draw_as_the_loader_does(out, start):
    dataset, loader = prep.Dataset(out, **AUGMENTED), prep.Loader(out, 23, **AUGMENTED)
    workers = DataLoader(dataset, 23, num_workers=1, persistent_workers=True, multiprocessing_context=start)
    for epoch in range(2):
        dataset.set_epoch(epoch)
        loader.set_epoch(epoch)
        (batch,), (wanted,) = workers, loader
        assert batch["keys"] == sorted(wanted["keys"])
        for name in ("pixel_values", "input_ids"):
            assert torch.equal(batch[name], wanted[name][np.argsort(wanted["keys"])])


def test_random_split_is_refused_only_where_a_sample_could_be_on_both_sides(stored):
    a, b = stored["jpeg"], stored["uint8"]
    for dataset in (prep.Dataset({a: 3, b: 1}), prep.Dataset(a, weights="row % 3")):
        with pytest.raises(prep.UsageError, match="both sides"):
            random_split(dataset, [0.5, 0.5])
    for dataset, size in ((prep.Dataset({a: 1, b: 1}), 46), (prep.Dataset(a, weights="row % 2"), 11)):
        items = [item for side in random_split(dataset, [0.5, 0.5]) for item in side]
        assert len({(int(item.get("datasets", 0)), item["keys"]) for item in items}) == len(items) == size
