"""A view reads like the copy that the same selection makes, for as long as its parent has those samples."""

import json
import pickle
import shutil

import numpy as np
import pytest

import prep as package
from prep import DatasetError, Loader, UsageError, build_dataset
from prep.curate.select import select_dataset
from prep.dataset.reader import Selection
from tests.built import samples, snapshot, write_manifest
from tests.commands import prep_here as prep
from tests.curate.planted import HEADER, ROWS, TINY, embed, rows, score
from tests.curate.test_columns import columns

WHERE = "row IN (0, 2, 6, 7)"  # Nothing of the second shard, and all of the third.


def read(location):
    """Each sample's key and members, which all three ways of reading must agree on."""
    reader = pickle.loads(pickle.dumps(Selection(location)))
    found = [reader.sample(number).packed for number in range(len(reader))]
    for method in (reader.samples, reader.scan):
        assert [one.packed for shard in reader.shards for one in method(shard, range(shard.samples))] == found
    return found


def keys(location):
    return [int(key[:9]) for key in columns(location, "key")["key"]]


def test_a_view_has_no_shards_and_gives_what_the_copy_gives(data, tmp_path):
    view, copy = tmp_path / "view", tmp_path / "copy"
    score(data, [n / 8 for n in range(8)])
    embed(data, range(8))
    columns(data, "id")
    assert "Kept 4 of 8" in prep("select", data, view, "--view", "--where", WHERE)
    select_dataset(data, copy, where=WHERE)
    assert not [*view.rglob("*.tar"), *view.glob("annotations")]
    assert read(view) == read(copy) and rows(copy) == [0, 2, 6, 7]
    assert package.open(view).table == package.open(copy).table
    assert columns(view, "score", "id") == {"score": [0, 2 / 8, 6 / 8, 7 / 8], "id": ["12", "14", "18", "19"]}
    assert np.array_equal(package.open(view).embeddings(), package.open(data).embeddings()[[0, 2, 6, 7]])
    ours, theirs = (next(iter(Loader(one, 4, evaluate=True))) for one in (view, copy))
    assert ours["keys"] == theirs["keys"] and ours["pixel_values"].equal(theirs["pixel_values"])
    assert "4 with 5 captions" in prep("inspect", view) and "intact" in prep("verify", view)

    select_dataset(view, again := tmp_path / "again")
    assert snapshot(again / "shards") == snapshot(copy / "shards")
    assert Selection(again).info.counts == Selection(copy).info.counts


def test_a_view_of_a_view_has_the_columns_of_both_and_a_history(data, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    select_dataset(data, first, view=True, where=WHERE)
    score(first, [0.1, 0.4, 0.2, 0.3])
    select_dataset(first, second, view=True, top=0.5, by="score")
    embed(data, range(8))
    assert not (data / "annotations/score").exists()
    assert columns(second, "score", "label") == {"score": [0.4, 0.3], "label": ["cat", "dog"]}
    assert read(second) == [read(data)[2], read(data)[7]] and len(package.open(second).embeddings()) == 2
    history = prep("inspect", second).partition("History")[2].split("prep ")
    assert [line.strip() for line in history[-4:-1]] == [
        f"select {data} NEW --where '{WHERE}' --view",
        "score OUT --model a/clip --name score",
        f"select {first} NEW --top 0.5 --by score --view",
    ]


def test_a_view_outlasts_an_append_a_repair_and_a_move(pictures, tmp_path):
    home, media = tmp_path / "home", shutil.copytree(pictures, tmp_path / "m", ignore=lambda *_: ["built"])
    out, view = home / "out", home / "views/view"
    sound = (media / "1.png").read_bytes()
    (media / "1.png").write_bytes(sound[:50])
    build_dataset(media / "m.csv", out, **TINY)
    select_dataset(out, view, view=True, where=WHERE)
    before = read(view)
    build_dataset(write_manifest(media / "more.csv", [("10.png", "x")]), out, append=True, **TINY)
    (out / "shards/000000.tar").unlink()
    assert "000000.tar" in prep("verify", view, status=1)
    (media / "1.png").write_bytes(sound)
    build_dataset(media / "more.csv", out, append=True, **TINY)
    assert read(view) == before
    view = view.rename(tmp_path / "elsewhere")
    assert read(view) == before
    view.rename(home / "views/view")
    assert read(home.rename(tmp_path / "moved") / "views/view") == before


def test_a_view_finds_its_samples_where_others_have_come_between_them(data, tmp_path):
    select_dataset(data, parent := tmp_path / "parent", where="row IN (0, 2)")
    select_dataset(parent, view := tmp_path / "view", view=True, where="row = 2")
    shutil.rmtree(parent)
    select_dataset(data, parent, where="row < 3")
    assert read(view) == [read(data)[2]]


def test_a_view_whose_parent_has_changed_or_gone_says_so(data, pictures, tmp_path):
    select_dataset(data, view := tmp_path / "view", view=True, where=WHERE)
    shutil.rmtree(data)
    assert f"parent {data} is gone" in prep("inspect", view, status=1)
    changed = [*ROWS[:8], ("0.png", "another second caption", *ROWS[8][2:]), ROWS[9]]
    build_dataset(write_manifest(tmp_path / "m.csv", changed, HEADER), data, media_root=pictures, **TINY)
    with pytest.raises(DatasetError, match=r"has changed, and its 000000\.tar"):
        Loader(view, 2)
    shutil.rmtree(data)
    with pytest.raises(DatasetError, match="is gone"):
        Selection(view.rename(data))


def test_a_remote_view_of_a_remote_dataset(data, tmp_path):
    remote = f"memory://{tmp_path.name}"
    select_dataset(data, f"{remote}/out")
    select_dataset(f"{remote}/out", f"{remote}/view", view=True, where=WHERE)
    select_dataset(f"{remote}/view", tmp_path / "local", view=True, where="row > 0")
    assert read(tmp_path / "local") == [read(data)[n] for n in (2, 6, 7)]
    assert json.loads(prep("inspect", f"{remote}/view", "--json"))["view"]["relative"] == "../out"


def test_a_view_takes_no_append(data, pictures, tmp_path):
    select_dataset(data, view := tmp_path / "view", view=True)
    with pytest.raises(UsageError, match="is a view"):
        build_dataset(pictures / "m.csv", view, append=True, **TINY)
    assert len(samples(data)) == len(keys(view))
