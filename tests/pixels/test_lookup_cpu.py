import numpy as np
import pytest

from prep.pixels.lookup.cpu import lookup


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
