import json
import shutil
from itertools import islice

import pytest
import torch

import prep
from tests.loader.numbered import AUGMENTED, flip_a_bit, numbers, write_numbered


def state_after(loader, steps):
    list(islice(loader, steps))
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("evaluate", [False, True])
@pytest.mark.parametrize(("world_size", "workers"), [(1, 0), (2, 3), (3, 1)])
def test_resume_at_every_step_under_other_counts(out, world_size, workers, evaluate):
    loader = prep.Loader(out, 6, num_workers=2, evaluate=evaluate, **AUGMENTED)
    loader.set_epoch(4)
    unbroken = list(loader)
    for done in range(len(loader) + 1):
        loader.set_epoch(4)
        state = state_after(loader, done)
        assert (state["epoch"], state["batches"]) == (4, done)
        assert len(json.dumps(state)) < 200
        ranks = []
        for rank in range(world_size):
            place = {"rank": rank, "world_size": world_size, "num_workers": workers}
            resumed = prep.Loader(out, 6 // world_size, evaluate=evaluate, **place, **AUGMENTED | {"seed": 9})
            resumed.load_state_dict(state)
            resumed.set_epoch(4)
            assert resumed.state_dict() == state
            ranks.append(list(resumed))
            assert resumed.state_dict()["batches"] == len(loader)
        for wanted, *parts in zip(unbroken[done:], *ranks, strict=True):
            for name in ("pixel_values", "input_ids"):
                assert torch.equal(torch.cat([part[name] for part in parts]), wanted[name])


def test_another_global_batch_goes_on_with_the_samples_that_are_left(out):
    (order,) = numbers(prep.Loader(out, 23))
    resumed = prep.Loader(out, 5)
    resumed.load_state_dict(state_after(prep.Loader(out, 4), 2))
    assert numbers(resumed) == [order[8:13], order[13:18], order[18:]]


def test_a_resumed_loader_can_be_resumed_again_under_yet_another_batch(out):
    (order,) = numbers(prep.Loader(out, 23))
    second, third = prep.Loader(out, 3), prep.Loader(out, 6)
    second.load_state_dict(state_after(prep.Loader(out, 4), 2))
    third.load_state_dict(state_after(second, 1))
    assert numbers(third) == [order[11:17], order[17:]]


def test_a_states_seed_holds_in_later_epochs(out):
    saved, resumed = prep.Loader(out, 4, seed=5), prep.Loader(out, 4, seed=6)
    resumed.load_state_dict(state_after(saved, 2))
    for loader in (saved, resumed):
        loader.set_epoch(1)
    assert numbers(resumed) == numbers(saved)


def test_naming_the_epoch_of_a_new_iterator_keeps_the_state_with_it(out):
    loader = prep.Loader(out, 4)
    batches = iter(loader)
    loader.set_epoch(0)
    next(batches)
    assert loader.state_dict()["batches"] == 1


def test_consumed_samples_are_not_read_again(out, tmp_path):
    shutil.copytree(out, tmp_path, dirs_exist_ok=True)
    loader = prep.Loader(tmp_path, 4, num_workers=2)
    state, unbroken = state_after(loader, 3), numbers(loader)
    for sample in (sample for batch in unbroken[:3] for sample in batch):
        flip_a_bit(tmp_path, *divmod(sample, 5))
    loader.load_state_dict(state)
    assert numbers(loader) == unbroken[3:]


def test_a_state_is_used_once_and_another_epoch_drops_it(out):
    loader = prep.Loader(out, 4)
    state = state_after(loader, 2)
    loader.load_state_dict(state)
    assert [len(list(loader)), len(list(loader))] == [3, 5]
    loader.load_state_dict(state)
    loader.set_epoch(1)
    assert len(list(loader)) == 5


def test_an_old_iterator_does_not_move_the_state(out):
    loader = prep.Loader(out, 4)
    old = iter(loader)
    loader.set_epoch(1)
    next(old)
    assert (loader.state_dict()["epoch"], loader.state_dict()["batches"]) == (1, 0)


def test_states_that_do_not_fit_are_refused(out, tmp_path):
    loader = prep.Loader(out, 4)
    for state, message in [
        (prep.Loader(write_numbered(tmp_path, 22), 4).state_dict(), "saved on other shards"),
        (prep.Loader(out, 4, evaluate=True).state_dict(), "evaluate=True"),
        (loader.state_dict() | {"position": 24}, "position is 24"),
        ({"epoch": 1}, "has no dataset"),
    ]:
        with pytest.raises(prep.UsageError, match=message):
            loader.load_state_dict(state)
