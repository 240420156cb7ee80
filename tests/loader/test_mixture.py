from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prep.errors import UsageError
from prep.loader.order import Order
from tests.loader.numbered import mixture_of

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
seeds, epochs = st.integers(0, 2**63), st.integers(0, 10**6)
sizes_and_weights = st.lists(st.tuples(st.integers(1, 30), st.integers(1, 5)), min_size=1, max_size=4)


def drawn(mixture, seed, epochs):
    """The dataset, sample and lap at each position of these epochs."""
    return np.hstack([mixture.shuffled(np.arange(len(mixture)), seed, epoch) for epoch in epochs])[:3].T


def taken(mixture, batch_size, world_size, seed, epoch, position=0):
    """The same, as the ranks take them step by step."""
    orders = [Order(mixture, batch_size, rank, world_size, False, seed, epoch) for rank in range(world_size)]
    steps = zip(*(order.batches(position) for order in orders), strict=True)
    return [row for step in steps for draws, _ in step for row in np.transpose(draws[:3]).tolist()]


@seeded
@given(st.integers(1, 300), seeds, epochs, st.sampled_from([1, 3, 0.1]))
def test_one_dataset_comes_whole_in_each_epoch_whatever_its_weight(size, seed, epoch, weight):
    datasets, samples, laps = drawn(mixture_of([size], [weight]), seed, [epoch]).T
    assert (set(datasets), sorted(samples), set(laps)) == ({0}, list(range(size)), {epoch})
    assert np.array_equal(samples, drawn(mixture_of([size]), seed, [epoch])[:, 1])


@seeded
@given(sizes_and_weights, seeds)
def test_any_run_of_positions_as_long_as_the_weights_sum_has_their_proportions(parts, seed):
    sizes, weights = zip(*parts, strict=True)
    datasets = drawn(mixture_of(sizes, weights), seed, range(5, 7 + sum(weights) // sum(sizes)))[:, 0]
    for run in np.lib.stride_tricks.sliding_window_view(datasets, sum(weights)):
        assert tuple(np.bincount(run)) == weights


@seeded
@given(sizes_and_weights, seeds)
def test_no_sample_repeats_until_its_dataset_is_used_up(parts, seed):
    sizes, weights = zip(*parts, strict=True)
    draws = drawn(mixture_of(sizes, weights), seed, range(4))
    for dataset, size in enumerate(sizes):
        _, samples, laps = draws[draws[:, 0] == dataset].T
        assert laps.tolist() == [turn // size for turn in range(len(samples))]
        assert len(set(zip(laps, samples, strict=True))) == len(samples)
        assert set(samples) <= set(range(size))


@seeded
@given(sizes_and_weights, seeds, epochs, st.data())
def test_any_ranks_resume_at_any_position_with_the_same_samples(parts, seed, epoch, data):
    mixture = mixture_of(*zip(*parts, strict=True))
    world_size = data.draw(st.integers(1, min(4, len(mixture))))
    batch_size = data.draw(st.integers(1, len(mixture) // world_size))
    position = data.draw(st.integers(0, len(mixture)))
    end = len(mixture) - (len(mixture) - position) % (batch_size * world_size)
    whole = drawn(mixture, seed, [epoch]).tolist()
    assert taken(mixture, batch_size, world_size, seed, epoch, position) == whole[position:end]


def test_each_dataset_and_each_lap_has_its_own_order():
    draws = drawn(mixture_of([50, 50]), 0, range(2))
    orders = {tuple(draws[(draws[:, 0] == d) & (draws[:, 2] == lap), 1]) for d, lap in np.ndindex(2, 2)}
    assert len(orders) == 4


@pytest.mark.parametrize(
    "weights", [[0.7, 0.2, 0.1], np.float32([0.7, 0.2, 0.1]), [Fraction(7, 3), 2 / 3, 1 / 3]]
)
def test_far_positions_and_fractional_weights(weights):
    far = np.arange(10**12, 10**12 + 1000)
    draws = mixture_of([10**12, 10**9, 7], weights).shuffled(far, 0, 1000)
    assert np.bincount(draws.datasets).tolist() == [700, 200, 100]
    assert len(set(draws.samples[draws.datasets == 0])) == 700


def test_evaluation_takes_each_dataset_whole():
    draws = mixture_of([2, 3], [9, 1]).in_order(np.arange(5))
    assert (draws.datasets.tolist(), draws.samples.tolist()) == ([0, 0, 1, 1, 1], [0, 1, 0, 1, 2])


@pytest.mark.parametrize("weight", [0, -1, float("nan"), float("inf"), "3", None, True])
def test_a_weight_that_is_no_positive_number_is_refused(weight):
    with pytest.raises(UsageError, match=f"weight is {weight!r}"):
        mixture_of([5, 5], [1, weight])
