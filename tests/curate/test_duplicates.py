import numpy as np

from prep.curate.duplicates import MAX_DISTANCE, Looks, find_among, find_copies


def looks(bits, duration=None):
    hashes = np.packbits(bits, axis=1).view(np.uint64)
    return Looks(hashes, np.zeros(len(bits)), np.ones(len(bits)) if duration is None else duration)


def test_planted_copies_are_found_among_many_hashes():
    rng = np.random.default_rng(0)
    bits = rng.random((10_000, 256)) < 0.5
    bits[-500:] = bits[:500] ^ (rng.random((500, 256)) < 0.04)
    assert find_copies(looks(bits)).tolist() == [*range(9_500), *range(500)]
    assert find_among(looks(bits), 300).tolist() == [-1] * 9_200 + [*range(300)] + [-1] * 200


def test_a_chain_of_similar_clips_does_not_collapse():
    rng = np.random.default_rng(0)
    steps = np.array([rng.permutation(256) < MAX_DISTANCE * 0.6 for _ in range(52)])
    for bits in (np.logical_xor.accumulate(steps), rng.permutation(np.logical_xor.accumulate(steps))):
        kept, expected = [], []
        for number, one in enumerate(bits):
            matches = [other for other in kept if (one != bits[other]).sum() <= MAX_DISTANCE]
            kept += [number] * (not matches)
            expected.append(matches[0] if matches else number)
        assert 15 < len(kept) < 30
        assert find_copies(looks(bits)).tolist() == expected


def test_one_of_thousands_of_black_clips_stays_for_each_length():
    black = looks(np.zeros((2000, 256), bool), np.tile([1.0, 1.1, 1.2, 9.0], 500))
    assert find_copies(black).tolist() == [0, 0, 2, 3] * 500
    assert black.duration[find_among(black, 1000)][3::4].tolist() == [9.0] * 250
