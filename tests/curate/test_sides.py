"""However a manifest spells a video, all its samples are on one side of a split."""

import os
from hashlib import blake2b

import pytest

from prep import build_dataset
from tests.built import samples, write_manifest
from tests.commands import prep_here as prep
from tests.media import write_video

VIDEOS = 12
TINY = {"size": 16, "frames": 1, "workers": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each caption is its video's number. The first spelling of each video differs from the next video's."""
    folder = tmp_path_factory.mktemp("sides")
    write_video(folder / "0.mp4", 8, fps=2, size=(32, 32))
    rows = []
    for n in range(VIDEOS):
        path = folder / f"{n}.mp4"
        n and os.link(folder / "0.mp4", path)
        names = [path.name, f"./{path.name}", path, path.as_uri()]
        rows += [(names[(n + at) % 4], n, at, at + 1) for at in range(4)]
    build_dataset(write_manifest(folder / "first.csv", rows[::4]), folder / "grown", **TINY)
    build_dataset(write_manifest(folder / "all.csv", rows), folder / "out", **TINY)
    (folder / "more").mkdir()
    write_manifest(folder / "more/m.csv", [(f"../{n}.mp4", n, 0.5, 2) for n in range(VIDEOS)])
    return folder


def held_out(out, scratch):
    sides = []
    for side in ("train", "val"):
        prep("select", out, scratch / side, "--split", side, "--val-share", 0.5)
        sides.append([int(sample["captions"][0]) for sample in samples(scratch / side)])
    assert len(sides[0]) + len(sides[1]) == len(samples(out))
    assert not set(sides[0]) & set(sides[1])
    return set(sides[1])


def test_four_spellings_are_one_video_and_an_append_moves_none(folder, tmp_path):
    first = held_out(folder / "grown", tmp_path / "first")
    assert held_out(folder / "out", tmp_path / "all") == first
    for manifest in ("all.csv", "more/m.csv"):
        build_dataset(folder / manifest, folder / "grown", append=True, **TINY)
    assert len(samples(folder / "grown")) == 5 * VIDEOS
    assert held_out(folder / "grown", tmp_path / "grown") == first


def test_a_selection_of_a_selection_knows_the_spellings_without_its_parents(folder, tmp_path):
    prep("select", folder / "out", tmp_path / "a", "--where", "start < 3")
    prep("select", tmp_path / "a", tmp_path / "b", "--where", "start > 0")
    (tmp_path / "a").rename(tmp_path / "gone")
    assert held_out(tmp_path / "b", tmp_path)


def test_a_video_with_one_spelling_is_on_the_side_that_its_name_draws(folder, tmp_path):
    prep("select", folder / "out", tmp_path / "a", "--where", "start = 0")
    names = {int(one["captions"][0]): os.path.normpath(one["source"]) for one in samples(tmp_path / "a")}
    draws = {n: blake2b(f"0 {name}".encode(), digest_size=4).digest() for n, name in names.items()}
    assert held_out(tmp_path / "a", tmp_path) == {n for n, draw in draws.items() if draw[3] < 128}
