from itertools import product

import numpy as np
import pytest

from prep.errors import UsageError
from prep.loader.order import Order
from prep.loader.randomness import shuffled
from tests.loader.numbered import mixture_of


def steps(samples, batch_size, world_size, evaluate):
    """For each step, each rank's samples."""
    orders = [
        Order(mixture_of([samples]), batch_size, rank, world_size, evaluate) for rank in range(world_size)
    ]
    ranks = [[draws.samples.tolist() for draws, _ in order.batches()] for order in orders]
    assert {len(batches) for batches in ranks} == {orders[0].steps()}
    return list(zip(*ranks, strict=True))


@pytest.mark.parametrize("size", [*range(1, 20), 1000, 1025, 65537])
def test_it_is_a_permutation(size):
    assert np.array_equal(np.sort(shuffled(np.arange(size), size, 3, 1)), np.arange(size))


def test_the_order_is_that_of_version_0_1_0_whose_states_must_resume():
    assert mixture_of([10]).shuffled(np.arange(10), 3, 1).samples.tolist() == [9, 3, 7, 0, 2, 8, 6, 1, 5, 4]
    large = mixture_of([10**9]).shuffled(np.arange(4), 7, 12)
    assert large.samples.tolist() == [493102557, 416121303, 497798842, 631189302]


def test_a_position_does_not_depend_on_those_asked_with_it():
    assert np.array_equal(shuffled(np.arange(500), 999, 0, 0)[77:80], shuffled(np.arange(77, 80), 999, 0, 0))


def test_every_sample_is_as_likely_at_every_position():
    size, epochs = 7, 2100
    counts = np.zeros((size, size))
    for epoch in range(epochs):
        counts[np.arange(size), shuffled(np.arange(size), size, 0, epoch)] += 1
    chi_square = ((counts - epochs / size) ** 2 / (epochs / size)).sum()
    assert chi_square < 80  # about 42 by chance, and above 80 once in a thousand


@pytest.mark.parametrize("size", [10**7, 10**12])
def test_neighbours_come_from_all_over_and_differ_by_seed_and_epoch(size):
    first, next_epoch, next_seed = (shuffled(np.arange(4000), size, *key) for key in [(0, 0), (0, 1), (1, 0)])
    assert np.bincount(first * 10 // size).min() > 320
    assert abs(np.corrcoef([first[1:], first[:-1], next_epoch[1:], next_seed[1:]]) - np.eye(4)).max() < 0.06


@pytest.mark.parametrize(("batch_size", "world_size"), list(product([1, 2, 5], [1, 2, 3, 7])))
def test_any_counts(batch_size, world_size):
    full = batch_size * world_size
    for samples in range(1, 2 * full + 3):
        batches = [batch for step in steps(samples, batch_size, world_size, True) for batch in step]
        assert [number for batch in batches for number in batch] == list(range(samples))
        assert max(map(len, batches)) <= batch_size
        if samples >= len(batches):
            assert all(batches)

        if samples < full:
            with pytest.raises(UsageError, match="fewer than one step"):
                steps(samples, batch_size, world_size, False)
        else:
            taken = np.array(steps(samples, batch_size, world_size, False))
            assert taken.shape == (samples // full, world_size, batch_size)
            assert len(np.unique(taken)) == taken.size
