"""What comes when nobody calls `set_epoch`."""

import pickle
from itertools import islice

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader

import prep
from tests.loader.numbered import AUGMENTED, marks, numbers, write_numbered


def seen(batches):
    return [mark for batch in batches for mark in marks(batch)]


def told(source, epoch, **options):
    source.set_epoch(epoch)
    return seen(source if isinstance(source, prep.Loader) else DataLoader(source, 4, **options))


def test_a_whole_pass_moves_on_and_a_part_of_one_does_not(out):
    loader, other = (prep.Loader(out, 4, **AUGMENTED) for _ in range(2))
    next(iter(loader))
    passes = [seen(loader), seen(islice(loader, len(loader))), seen(loader)]
    assert passes == [told(other, epoch) for epoch in range(3)]
    assert told(loader, 7) == told(loader, 7) != seen(loader) == told(other, 8)


def test_a_state_from_after_the_loop_starts_the_next_epoch_unless_its_own_is_named(out):
    loader, resumed = prep.Loader(out, 4), prep.Loader(out, 4)
    list(loader)
    resumed.load_state_dict(state := loader.state_dict())
    assert state["epoch"] == 0
    assert numbers(resumed) == (second := numbers(loader))
    resumed.load_state_dict(state)
    resumed.set_epoch(0)
    assert [numbers(resumed), numbers(resumed)] == [[], second]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_each_pass_over_a_stream_is_the_next_epoch_for_all_its_workers(out, options):
    stream = pickle.loads(pickle.dumps(prep.stream(out, **AUGMENTED)))
    batches, workers = DataLoader(stream, 4, **options), options.get("num_workers", 0)
    next(iter(stream))
    iter(batches)  # A worker may end this pass before it has begun it.
    passes = [seen(batches), seen(batches)]
    epochs = [told(prep.stream(out, **AUGMENTED), epoch, num_workers=workers) for epoch in (1, 2, 3)]
    assert passes in (epochs[:2], epochs[1:])


def test_ranks_that_were_forked_from_one_stream_count_their_own_passes(out, monkeypatch):
    stream = prep.stream(out, **AUGMENTED)
    for rank in range(2):
        wanted = told(prep.stream(out, rank=rank, world_size=2, **AUGMENTED), 0)
        monkeypatch.setattr("prep.loader.trainers._in_process_group", lambda rank=rank: (rank, 2))
        assert seen(DataLoader(stream, 4)) == wanted


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_a_dataset_draws_from_torchs_generator(out, options):
    def two_passes():
        torch.manual_seed(0)
        batches = DataLoader(ConcatDataset([prep.Dataset(out, **AUGMENTED)]), 23, **options)
        return seen(batches), seen(batches)

    with torch.random.fork_rng([]):
        first, second = two_passes()
        assert two_passes() == (first, second)
    assert [number for number, _ in first] == [number for number, _ in second] == list(range(23))
    assert sum(one != other for one, other in zip(first, second, strict=True)) > 20


@pytest.mark.parametrize(("weights", "length"), [((23, 5), 28), ((1, 1), 46), ((9, 1), 41)])
def test_an_item_of_a_mixture_is_always_the_same_sample_and_every_sample_has_one(
    out, tmp_path, weights, length
):
    dataset = prep.Dataset(dict(zip((out, write_numbered(tmp_path, 5)), weights, strict=True)), crop=8)

    def names():
        return [(int(item["datasets"]), item["keys"]) for item in dataset]

    first = names()
    dataset.set_epoch(3)
    assert names() == first
    assert len(set(first)) == 28
    assert len(first) == length
    assert abs(sum(dataset for dataset, _ in first) - length * weights[1] / sum(weights)) < 1
