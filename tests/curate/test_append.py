"""A selection or a rewritten dataset takes new rows."""

import json
import shutil

import pytest

from prep import DatasetError, UsageError, build_dataset
from prep.curate.rewrite import rewrite_dataset
from prep.curate.select import select_dataset
from tests.built import reasons, samples, snapshot, write_manifest
from tests.commands import prep_here as prep
from tests.curate.planted import ROWS, TINY, rows
from tests.curate.test_columns import columns
from tests.released import usage


@pytest.fixture
def append(pictures, tmp_path):
    """Appends the parent's manifest, grown by these pictures."""

    def append(out, *names, **flags):
        grown = [*(row[:2] for row in ROWS), *((name, name) for name in names)]
        manifest = write_manifest(tmp_path / "grown.csv", grown, ("image", "caption"))
        return build_dataset(manifest, out, media_root=pictures, **{"append": True} | TINY | flags)

    return append


def counts(out):
    found = json.loads((out / "dataset.json").read_text())["counts"]
    return [found[name] for name in ("rows", "captions", "unselected", "rejected")]


def test_a_selection_of_a_selection_grows_and_takes_no_row_of_its_parents(data, append, tmp_path):
    new = tmp_path / "new"
    select_dataset(data, tmp_path / "first", where="row < 6")
    select_dataset(tmp_path / "first", new, where="label = 'cat' OR row = 1")
    for gone in (data, tmp_path / "first"):
        shutil.rmtree(gone)
    before = snapshot(new / "shards")
    with pytest.raises(UsageError, match="--append"):
        append(new, "10.png", append=False)
    with pytest.raises(UsageError, match="size"):
        append(new, "10.png", size=32)
    assert append(new, "10.png", "absent too.png", "11.png").built == 2
    assert append(new, "10.png", "absent too.png", "11.png", "12.png", retry_rejected=True).built == 1
    assert rows(new) == [0, 1, 2, 3, 10, 12, 13]
    assert snapshot(new / "shards")["000001.tar"] == before["000001.tar"]
    assert reasons(new) == {9: "missing", 11: "missing"}
    assert counts(new) == [14, 8, 4, 2]
    assert "intact" in prep("verify", new)
    assert columns(new, "label")["label"] == ["cat", "dog", "cat", "cat", None, None, None]

    select_dataset(new, tmp_path / "last", where="row IN (1, 13)")
    append(tmp_path / "last", "10.png", "12.png", "13.png")
    assert rows(tmp_path / "last") == [1, 13, 14]


def test_a_build_mends_the_shards_that_it_made_and_owns_up_to_the_others(data, append, tmp_path):
    select_dataset(data, new := tmp_path / "new", where="row < 2")
    append(new, "10.png")
    sound = snapshot(new)
    for name in ("000001.tar", "000000.tar"):
        shard = bytearray((new / "shards" / name).read_bytes())
        shard[600] ^= 1
        (new / "shards" / name).write_bytes(shard)
        assert "`prep build`, or for shards up to 000000, which are copies" in prep("verify", new, status=1)
        if name == "000001.tar":
            assert append(new, "10.png").built == 1 and snapshot(new) == sound
    with pytest.raises(DatasetError, match=r"000000\.tar.* cannot mend"):
        append(new, "10.png")
    select_dataset(data, tmp_path / "again", where="row < 2")
    shutil.copy(tmp_path / "again/shards/000000.tar", new / "shards")
    assert append(new, "10.png").built == 0 and snapshot(new) == sound


def test_a_rewritten_dataset_grows_with_its_new_settings(data, append, tmp_path):
    rewrite_dataset(data, new := tmp_path / "new", captions=["caption", "title"], context_length=9)
    append(new, "10.png", context_length=9)
    select_dataset(new, tmp_path / "last", where="row IN (0, 10)")
    assert counts(tmp_path / "last") == [11, 5, 7, 1]


def test_a_released_selection_grows_while_its_parent_is_there(copy, home):
    out, parent = copy("selected"), copy("scored")
    before, info = samples(out), usage.info(out)
    arguments = usage.build_arguments(home, out, "jpeg-uniform", source="media/more.csv", append=True)
    for location, status in ((home / "gone", 2), (parent, 0)):
        (out / "dataset.json").write_text(json.dumps(info | {"selection": {"from": str(location)}}))
        assert ("is gone" in prep(*arguments, status=status)) == bool(status)
    assert samples(out)[:-2] == before and rows(out)[-2:] == [9, 10]
    assert "intact" in prep("verify", out)
