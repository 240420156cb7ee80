import numpy as np
import pytest

from prep.copies.duplicates import Looks, candidates, groups
from prep.pixels.measure import measure


def looks(bits, duration=None):
    hashes = np.packbits(bits, axis=1).view(np.uint64)
    return Looks(hashes, np.ones(len(bits)) if duration is None else duration)


def test_planted_hashes_are_grouped_and_most_others_are_left_alone():
    rng = np.random.default_rng(0)
    bits = rng.random((10_000, 256)) < 0.5
    bits[-500:] = bits[:500] ^ (rng.random((500, 256)) < 0.06)
    found = [group.tolist() for group in groups(looks(bits))]
    assert all(any(n in group and n + 9_500 in group for group in found) for n in range(500))
    assert sum(map(len, found)) < 1050


def test_a_mirrored_picture_s_stored_hash_is_near():
    pixels = np.random.default_rng(0).integers(256, size=(1, 224, 224, 3), dtype=np.uint8)
    digits = "".join(measure(one).phash for one in (pixels, pixels[:, :, ::-1], pixels[:, ::-1]))
    found = Looks(np.frombuffer(bytes.fromhex(digits), np.uint64).reshape(3, 4), np.zeros(3))
    mirrored, upside_down = found.take([0, 0]).distance(found.take([1, 2]))
    assert mirrored < 8 and upside_down > 100


def test_thousands_of_black_clips_make_a_group_for_each_length():
    black = looks(np.zeros((2000, 256), bool), np.tile([1.0, 1.1, 5.0, 9.0], 500))
    assert sorted(map(len, groups(black))) == [500, 500, 1000]


@pytest.mark.parametrize("firsts", [None, 4000])
def test_a_large_group_gives_each_copy_its_original(firsts):
    rng = np.random.default_rng(0)
    sketches = rng.normal(0, 0.03, (5000, 2, 64))
    sketches[4000:] = (sketches[:1000] + rng.normal(0, 0.002, (1000, 2, 64))) * [[1], [-1]]
    near = candidates(sketches.astype(np.float16), np.zeros(5000), firsts)
    assert (near[4000:, 0] == np.arange(1000)).mean() > 0.99
    assert (near < np.arange(5000).clip(max=firsts)[:, None]).all()


def test_thousands_of_equal_sketches_all_lead_to_the_first():
    near = candidates(np.ones((3000, 2, 64), np.float16), np.zeros(3000))
    assert near[:, 0].tolist() == [-1] + [0] * 2999
