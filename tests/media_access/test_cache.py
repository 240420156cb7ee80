import json
import os
import pickle
import random
import subprocess
import sys

import pytest

from prep.dataset.reader import Selection
from prep.errors import UsageError
from prep.recipe import Recipe
from tests.dataset.synthetic import write_dataset
from tests.servers import file_server

SHARDS, EACH = 8, 3


def write(out, seed):
    draw = random.Random(seed)
    members = ({"txt": draw.randbytes(20_000)} for _ in range(SHARDS * EACH))
    write_dataset(out, members, Recipe(frames=8, shard_size=EACH))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    write(folder / "a", 0)
    write(folder / "b", 1)
    return folder


@pytest.fixture
def server(folder):
    with file_server(folder) as running:
        yield running


def epoch(reader, seed=0):
    order = random.Random(seed).sample(range(len(reader)), len(reader))
    return {number: reader.sample(number).packed for number in order}


def fetched(served):
    """The shards and indexes that were asked for since the last call, once for each request."""
    names, served[:] = [name for name, _ in served if not name.endswith("dataset.json")], []
    return names


def copies(cache):
    return sorted(cache.rglob("*.sparse"))


def room_for(shards, folder):
    return (shards + 0.5) * (folder / "a/shards/000000.tar").stat().st_size / 2**30


def test_what_was_read_once_comes_from_the_disk(server, folder, tmp_path):
    (url, served), expected = server, epoch(Selection(folder / "a"))
    first = Selection(f"{url}/a", cache=tmp_path)
    assert epoch(first) == expected
    assert len(fetched(served)) == SHARDS * EACH + SHARDS
    later = pickle.loads(pickle.dumps(Selection(f"{url}/a", cache=tmp_path)))
    assert epoch(later, 1) == expected
    assert [sample.packed for sample in later.scan(later.shards[1], range(1, 3))] == [
        expected[4],
        expected[5],
    ]
    assert fetched(served) == []


def test_a_scan_fills_the_cache_from_where_it_ends(server, folder, tmp_path):
    (url, served), expected = server, epoch(Selection(folder / "a"))
    reader = Selection(f"{url}/a", cache=tmp_path)
    reader.sample(0)
    served.clear()
    assert [sample.packed for sample in reader.scan(reader.shards[0], range(3))] == [
        expected[n] for n in range(3)
    ]
    reader.sample(2)
    assert served == [("a/shards/000000.tar", len(expected[1]) + len(expected[2]))]


def test_damage_in_the_cache_is_fetched_again(server, folder, tmp_path):
    url, served = server
    expected = epoch(Selection(f"{url}/a", cache=tmp_path))
    data = bytearray(copies(tmp_path)[0].read_bytes())
    data[5000] ^= 1
    data[-1] ^= 1
    copies(tmp_path)[0].write_bytes(data)
    for requests in (2, 0):
        served.clear()
        assert epoch(Selection(f"{url}/a", cache=tmp_path)) == expected
        assert len(fetched(served)) == requests


def test_a_dataset_larger_than_the_bound_keeps_the_same_shards(server, folder, tmp_path):
    (url, served), gb = server, room_for(3, folder)
    reader = Selection(f"{url}/a", cache=tmp_path, cache_gb=gb)
    epoch(reader)
    kept = copies(tmp_path)
    for seed in (1, 2):
        served.clear()
        assert epoch(reader, seed) == epoch(Selection(folder / "a"))
        assert (len(fetched(served)), copies(tmp_path)) == ((SHARDS - 3) * EACH, kept)
    assert sum(file.stat().st_size for file in kept) <= gb * 2**30


def test_only_our_own_idle_copies_make_way(server, folder, tmp_path):
    (url, _), options = server, {"cache": tmp_path, "cache_gb": room_for(3, folder)}
    epoch(Selection(f"{url}/a", **options))
    first, theirs = copies(tmp_path), [tmp_path / "notes.tar", tmp_path / "prep-cache/notes.tar"]
    for file in theirs:
        file.write_bytes(bytes(500_000))
    epoch(Selection(f"{url}/b", **options))
    assert copies(tmp_path) == first
    for file in [*first, *theirs]:
        os.utime(file, (0, 0))
    epoch(Selection(f"{url}/b", **options))
    assert (len(copies(tmp_path)), set(copies(tmp_path)) & set(first)) == (3, set())
    Selection(f"{url}/b", cache=tmp_path, cache_gb=room_for(1, folder))
    assert len(copies(tmp_path)) == 1
    assert all(file.stat().st_size == 500_000 for file in theirs)


def test_processes_share_it_within_the_bound(server, folder, tmp_path):
    url, served = server
    script = """if True:
        import json, os, random, sys
        from prep.dataset.reader import Selection
        url, options, local = json.loads(sys.argv[1])
        reader, expected = Selection(url, **options), Selection(local)
        first, second = os.fork(), os.fork()
        order = random.Random(os.getpid()).sample(range(len(reader)), len(reader))
        assert all(reader.sample(n).packed == expected.sample(n).packed for n in order)
        assert all(os.waitpid(child, 0)[1] == 0 for child in (first * bool(second), second) if child)
    """
    options = {"cache": str(tmp_path), "cache_gb": room_for(5, folder)}
    arguments = json.dumps([f"{url}/a", options, str(folder / "a")])
    subprocess.run([sys.executable, "-c", script, arguments], check=True, timeout=120)
    served.clear()
    epoch(Selection(f"{url}/a", **options))
    assert (len(copies(tmp_path)), len(fetched(served))) == (5, 3 * EACH + 3)


def test_wrong_arguments_and_a_local_dataset(server, folder, tmp_path):
    (tmp_path / "file").touch()
    for options, message in [
        ({"cache": tmp_path, "cache_gb": 0}, "cache_gb is 0"),
        ({"cache": True}, "must be a local folder"),
        ({"cache": tmp_path / "file"}, "cannot keep a cache in"),
    ]:
        with pytest.raises(UsageError, match=message):
            Selection(f"{server[0]}/a", **options)
    epoch(Selection(folder / "a", cache=tmp_path / "unused"))
    assert not (tmp_path / "unused").exists()
