"""`where`, `weights` and `distinct`: which samples come, how often, and beside which others."""

import json
import pickle
from collections import Counter
from itertools import chain, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import prep
from prep.loader.distinct import Distinct
from prep.loader.mixture import Mixture, WeightedLap
from prep.text.pretrained import load_pretrained, pretrained_files
from tests.commands import prep_here
from tests.loader.numbered import AUGMENTED, marks, mixture_of, numbers, write_numbered
from tests.servers import file_server

RULES = {"where": "row != 7", "weights": "row % 4 * 0.7", "distinct": ["row % 6", "row // 3"], **AUGMENTED}


def flat(batches):
    return list(chain(*numbers(batches)))


def test_where_a_view_and_a_copy_give_the_same_batches(tmp_path):
    files = pretrained_files(*load_pretrained(prep.Recipe(context_length=3)))
    out, where = write_numbered(tmp_path / "out", 23, files=files), "row % 3 = 1 AND row NOT BETWEEN 5 AND 9"
    prep_here("select", out, tmp_path / "copy", "--where", where)
    prep_here("select", out, tmp_path / "view", "--where", where, "--view")
    wanted = list(map(marks, prep.Loader(tmp_path / "copy", 2, **AUGMENTED)))
    with file_server(tmp_path) as (url, _):
        for place in (tmp_path, url):
            for name, options in [("out", {"where": where}), ("view", {})]:
                assert list(map(marks, prep.Loader(f"{place}/{name}", 2, **options, **AUGMENTED))) == wanted
                for read in (prep.Dataset, prep.stream):
                    found = flat(DataLoader(read(f"{place}/{name}", **options)))
                    assert sorted(found) == [1, 4, 10, 13, 16, 19, 22]
    (batch,) = prep.Loader({out: 1, tmp_path / "view": 1}, 9, where="row < 4", evaluate=True, columns=["row"])
    assert batch["row"].tolist() == [0, 1, 2, 3, 1]


@pytest.mark.parametrize(
    "weights", [[0.1, 0.9, 2.25, 0, 1, 0.75], [0.5] * 8, [3, 0, 1], [0.999, 0.001, 1.5, 0.5]]
)
def test_a_sample_comes_its_whole_part_or_once_more_and_its_weight_on_average(weights):
    mixture, epochs = Mixture([WeightedLap(np.array(weights, float), 0)]), 600
    assert len(mixture) == round(sum(weights))
    drawn = (mixture.shuffled(np.arange(len(mixture)), 1, epoch).samples for epoch in range(epochs))
    counts = np.array([np.bincount(samples, minlength=len(weights)) for samples in drawn])
    assert (counts >= np.floor(weights)).all() and (counts <= np.ceil(weights)).all()
    assert np.abs(counts.mean(0) - weights).max() < 4 * 0.5 / epochs**0.5
    if len(set(weights)) == 1:
        assert len(np.unique(counts, axis=0)) > 65  # of the 70 ways to choose 4 of 8


def test_every_way_of_loading_repeats_by_weight_with_new_draws(out):
    options = {"weights": "CASE WHEN row < 3 THEN 2 * row WHEN row = 21 THEN 1 END", **AUGMENTED}
    (batch,), dataset = prep.Loader(out, 7, **options), prep.Dataset(out, **options)
    assert Counter(flat([batch])) == {1: 2, 2: 4, 21: 1}
    assert len(set(map(tuple, marks(batch)))) == 7
    dataset.set_epoch(0)
    assert sorted(marks(*DataLoader(dataset, 7))) == sorted(marks(batch))
    assert flat(prep.Loader(out, 7, evaluate=True, **options)) == list(range(23))


def test_a_streams_ranks_share_out_the_loaders_weighted_epochs(out):
    options = {"weights": "row % 3 * 0.75 + (row = 0)::INT * 1.5", **AUGMENTED}
    loader = prep.Loader(out, 18, **options)
    streams = [prep.stream(out, rank=rank, world_size=3, **options) for rank in range(3)]
    for _ in range(3):
        parts = [marks(*DataLoader(stream, 6)) for stream in streams]
        assert sorted(chain(*parts)) == sorted(marks(*loader))


@settings(max_examples=60)
@given(st.lists(st.integers(0, 8), min_size=1, max_size=60), st.integers(1, 6), st.integers(0, 99))
def test_one_expression_fills_as_many_batches_as_any_arrangement_could(values, size, epoch):
    left, most = Counter(values), 0
    while len(+left) >= size:  # Always taking from the largest groups is best.
        left.subtract(value for value, _ in left.most_common(size))
        most += 1
    mixture, values = mixture_of([len(values)]), np.array(values, np.int32)
    distinct = Distinct(mixture, ["x"], [values])
    if not most:
        with pytest.raises(prep.UsageError, match="lower batch_size"):
            distinct.positions(0, epoch, ((0, size),))
        return
    samples = mixture.shuffled(distinct.positions(0, epoch, ((0, size),)), 0, epoch).samples
    assert len(set(samples)) == len(samples) == most * size
    assert all(len(set(batch)) == size for batch in values[samples].reshape(most, size))


def test_two_expressions_with_common_values_leave_out_little_more_than_they_must():
    random, size = np.random.default_rng(0), 32
    groups = [random.zipf(1.3, 20_000).clip(max=10**6), random.integers(0, 300, 20_000)]
    groups = [np.unique(values, return_inverse=True)[1].astype(np.int32) for values in groups]
    mixture = mixture_of([20_000])
    alone, both = (
        Distinct(mixture, "x", some).positions(0, 0, ((0, size),)) for some in (groups[:1], groups)
    )
    assert len(set(both)) == len(both) > 0.97 * len(alone)
    for values in groups:
        batches = values[mixture.shuffled(both, 0, 0).samples].reshape(-1, size)
        assert (np.diff(np.sort(batches)) > 0).all()


@pytest.mark.parametrize("expressions", [1, 2])
@pytest.mark.parametrize("count", [60, 60_000])
def test_every_epoch_has_as_many_steps_whatever_it_draws(expressions, count):
    random, size = np.random.default_rng(0), 4
    groups = list(random.zipf(1.8, (expressions, count)).clip(max=count).astype(np.int32))
    mixture = Mixture([WeightedLap(weights := random.random(count) * 1.5, 0)])
    distinct, orders = Distinct(mixture, "xy", groups), []
    for epoch in range(80 if count < 100 else 4):
        samples = mixture.shuffled(distinct.positions(0, epoch, ((0, size),)), 0, epoch).samples
        assert (np.bincount(samples, minlength=count) <= np.ceil(weights)).all()
        assert all((np.diff(np.sort(values[samples].reshape(-1, size))) > 0).all() for values in groups)
        orders.append(tuple(samples))
    assert len(set(map(len, orders))) == 1 and len(set(orders)) == len(orders)


def test_distinct_holds_across_ranks_and_datasets_and_counts_who_sits_out(out, tmp_path):
    options = {"distinct": "CASE WHEN row < 10 THEN 'same' WHEN row < 14 THEN caption END", "world_size": 2}
    mixture = {out: 23, write_numbered(tmp_path, 12): 12}
    ranks, came = [prep.Loader(mixture, 3, rank=rank, **options) for rank in range(2)], set()
    for _ in range(12):
        steps = list(zip(*map(numbers, ranks), strict=True))
        # 20 samples are the same, so a step has one of those and 5 of the other 15.
        assert (len(steps), len(ranks[0]), ranks[1].left_out) == (3, 3, 35 - 18)
        for step in (one + other for one, other in steps):
            assert sum(number < 10 for number in step) == 1
            assert len(set(step)) == 6
            came.update(step)
    assert len(came) > 20


@pytest.mark.parametrize("world_size", [1, 3])
def test_all_rules_together_resume_at_every_step_on_other_ranks(out, world_size):
    loader = prep.Loader(out, 3, **RULES)
    loader.set_epoch(2)
    unbroken = list(map(marks, loader))
    assert len(unbroken) > 4
    for batch in unbroken:
        assert len({number % 6 for number, _ in batch}) == len({number // 3 for number, _ in batch}) == 3
        assert all(number % 4 and number != 7 for number, _ in batch)
    place = {"batch_size": 3 // world_size, "world_size": world_size}
    ranks = [prep.Loader(out, rank=rank, **place, **RULES | {"seed": 0}) for rank in range(world_size)]
    ranks = pickle.loads(pickle.dumps(ranks))
    for done in range(len(unbroken)):
        loader.set_epoch(2)
        list(islice(loader, done))
        for rank in ranks:
            rank.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert [list(chain(*map(marks, step))) for step in zip(*ranks, strict=True)] == unbroken[done:]


def test_distinct_goes_on_with_what_is_left_under_other_global_batches(out):
    state, taken = None, []
    for size, steps in [(4, 2), (3, 1), (3, 1), (2, None)]:
        loader = prep.Loader(out, size, distinct="row % 5")
        if state:
            loader.load_state_dict(state)
        batches, state = numbers(islice(loader, steps)), json.loads(json.dumps(loader.state_dict()))
        assert all(len({number % 5 for number in batch}) == size for batch in batches)
        taken += chain(*batches)
    assert len(set(taken)) == len(taken) == 22


@pytest.mark.parametrize("rule", ["where", "weights", "distinct"])
def test_a_state_is_refused_under_another_rule(out, rule):
    with pytest.raises(prep.UsageError, match="other weights, where or distinct"):
        other = prep.Loader(out, 2, **{rule: "row > 3"})
        prep.Loader(out, 2, **{rule: "row > 2"}).load_state_dict(other.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "rwo > 1"}, "where 'rwo > 1': .*The columns are key, row"),
        ({"where": "row >"}, "where 'row >': .*syntax"),
        ({"where": "row"}, "not true or false"),
        ({"where": "row < 0"}, "holds for no sample"),
        ({"weights": "2 - row"}, "is -20 for 000000022_0000"),
        ({"weights": "1 / row"}, "is inf for 000000000_0000"),
        ({"weights": "caption"}, "gives VARCHAR, not a number"),
        ({"weights": "NULL"}, "add up to 0"),
        ({"weights": [1, 2]}, "it must be an expression"),
        ({"distinct": ["row", "nothing"]}, "distinct 'nothing': "),
        ({"distinct": "'caption'"}, "no 2 samples were found that all differ"),
        ({"captions": {"caption": -1}}, "the weight of captions 'caption' is -1"),
        ({"captions": {"caption": 0}}, "the weight of captions 'caption' is 0"),
        ({"captions": ["caption"]}, "columns with their weights"),
        ({"std": (1, 0, 1)}, "std is 0"),
    ],
)
def test_a_mistake_gets_one_line(out, options, message):
    with pytest.raises(prep.UsageError, match=message) as error:
        prep.Loader(out, 2, **options)
    assert "\n" not in str(error.value)


def test_rules_that_a_dataset_or_a_stream_cannot_keep_are_refused(out):
    with pytest.raises(prep.UsageError, match="must be whole numbers"):
        prep.Dataset(out, weights="0.5")
    for read in (prep.Dataset, prep.stream):
        with pytest.raises(prep.UsageError, match=r"use prep\.Loader"):
            read(out, distinct="caption")
