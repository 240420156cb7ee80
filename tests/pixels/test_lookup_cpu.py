import numpy as np
import pytest
import torch
from torchvision.transforms.functional import normalize

from prep.pixels.lookup.cpu import lookup
from prep.pixels.lookup.table import formula_of, lookup_table


def random_view(random, shape, dtype):
    """A view of `shape` and the zeros behind it: any alignment, order of axes, gaps and direction."""
    order = [(0, 1, 2, 3, 4), (0, 1, 4, 2, 3), random.permutation(5)][random.integers(3)]
    steps = random.choice([1, 2, -1], 5, p=[0.8, 0.1, 0.1])
    stored = np.multiply(shape, abs(steps))[list(order)]
    skipped = random.integers(32)
    memory = np.zeros(skipped + stored.prod() + 32, dtype)
    whole = memory[skipped:-32].reshape(stored).transpose(np.argsort(order))
    return whole[tuple(slice(None, None, step) for step in steps)], memory


@pytest.mark.parametrize("bits", [np.int16, np.int32])
def test_any_strides_equal_numpy_indexing_and_nothing_else_is_written(bits):
    random = np.random.default_rng(0)
    for _ in range(400):
        shape = random.integers(1, [3, 3, 9, 100, 6])
        table = random.integers(1, 2**15, (shape[-1], 256), bits)
        (source, _), (out, memory) = random_view(random, shape, np.uint8), random_view(random, shape, bits)
        source[...] = random.integers(256, size=shape)
        lookup(table, source, out)
        assert np.array_equal(out, table[np.arange(shape[-1]), source])
        assert np.count_nonzero(memory) == out.size


@pytest.mark.parametrize("direction", [1, -1])
def test_arithmetic_gives_torchvisions_bits_for_every_byte(direction):
    random = np.random.default_rng(0)
    for _ in range(50):
        mean, std = random.uniform(-1, 1, 3).tolist(), random.uniform(0.01, 2, 3).tolist()
        frames = random.permuted(np.indices((1, 1, 2, 256, 3), np.uint8)[3], axis=3)[..., ::direction, :]
        formula = formula_of(lookup_table(mean, std), mean, std)
        # torch aligns this to a cache line, so no value comes from the table, which is left empty to show it.
        out = torch.empty(1, 1, 3, 2, 256)
        lookup(np.zeros((3, 256), np.int32), frames, out.view(torch.int32).movedim(2, -1).numpy(), 1, formula)
        assert torch.equal(out, normalize(torch.tensor(frames.copy()).movedim(-1, 2) / 255, mean, std))


def test_arithmetic_keeps_to_any_strides():
    random, mean, std = np.random.default_rng(0), [0.1, 0.5, 0.7], [0.2, 0.3, 0.9]
    table = lookup_table(mean, std).view(np.int32)
    for _ in range(400):
        shape = (*random.integers(1, [3, 3, 9, 100]), 3)
        (source, _), (out, memory) = (
            random_view(random, shape, np.uint8),
            random_view(random, shape, np.int32),
        )
        source[...] = random.integers(256, size=shape)
        lookup(table, source, out, formula=formula_of(table, mean, std))
        assert np.array_equal(out, table[np.arange(3), source])
        assert np.count_nonzero(memory) == out.size
