import numpy as np

from prep.copies import neighbours
from prep.progress import Stage


def test_the_index_for_large_datasets_agrees_with_comparing_every_pair(monkeypatch):
    monkeypatch.setattr(neighbours, "_EXACT_UP_TO", 1000)
    random, count = np.random.default_rng(0), 4000
    vectors = random.normal(size=(40, 64))[random.integers(40, size=count)] + random.normal(size=(count, 64))
    vectors[::4] = vectors[random.integers(300, size=1000)] + 0.3 * random.normal(size=(1000, 64))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    numbers, stage = np.arange(count), Stage("", "", count, 0)
    index = neighbours.Neighbours(neighbours.Vectors([vectors]), numbers, 0.95)
    assert not index.exact
    matches, cosines = index.keep(numbers, stage)
    assert index.keep(numbers[:9], stage)[0].tolist() == np.where(matches < 0, numbers, matches)[:9].tolist()

    dropped, near = matches >= 0, np.tril(vectors @ vectors.T, -1) >= 0.95
    assert not dropped[matches[dropped]].any()
    np.testing.assert_allclose(cosines[dropped], (vectors * vectors[matches]).sum(axis=1)[dropped], atol=5e-4)
    assert cosines[dropped].min() > 0.9499
    has_kept_match = near[:, ~dropped].any(axis=1)
    assert has_kept_match.sum() > 700 and dropped[has_kept_match].mean() > 0.98
