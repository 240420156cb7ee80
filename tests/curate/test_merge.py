import pytest

from prep import build_dataset
from prep.curate.select import select_dataset
from prep.dataset.reader import Selection
from tests.built import reasons, samples, write_manifest
from tests.commands import prep_here as prep
from tests.curate.planted import TINY, annotate, embed, rows, score
from tests.curate.test_columns import columns


@pytest.fixture
def other(pictures, tmp_path):
    rows = [("10.png", "ten", 1), ("gone.png", "gone", 2), ("11.png", "eleven", 3), ("11.png", "again", 4)]
    manifest = write_manifest(tmp_path / "other.csv", rows, ("image", "caption", "views"))
    build_dataset(manifest, tmp_path / "other", media_root=pictures, **TINY)
    return tmp_path / "other"


def test_rows_go_on_counting_and_shared_annotations_come_along(data, other, pictures, tmp_path):
    for out, values in ((data, range(8)), (other, [10, 11])):
        score(out, [value / 16 for value in values])
        embed(out, values, model=f"model/of-{out.name}")
        annotate(out, "rank", {"kind": "table", "table": out.name, "content": out.name}, list(values))
    select_dataset(data, view := tmp_path / "view", view=True, where="row IN (1, 3, 7)")
    printed = prep("merge", view, other, new := tmp_path / "new")
    assert "model_of-data, model_of-other" in printed
    assert [(one["key"], one["rows"]) for one in samples(new)[2:]] == [
        ("000000007_0000", [7]),
        ("000000010_0000", [10]),
        ("000000012_0000", [12, 13]),
    ]
    before = [samples(data)[n] for n in (1, 3, 7)] + samples(other)
    assert [one["members"] | {"json": 0} for one in samples(new)] == [
        one["members"] | {"json": 0} for one in before
    ]
    assert columns(new, "row", "score", "rank", "views") == {
        "row": [1, 3, 7, 10, 12],
        "score": [n / 16 for n in (1, 3, 7, 10, 11)],
        "rank": [1, 3, 7, 10, 11],
        "views": [9, 100, 2, 1, 3],
    }
    assert columns(new, "media_id")["media_id"][3:] == columns(other, "media_id")["media_id"]
    counts = Selection(new).info.counts
    assert (counts.rows, counts.captions, counts.unselected) == (14, 6, 6)
    assert reasons(new) == {9: "missing", 11: "missing"} and "intact" in prep("verify", new)
    assert f"prep merge {view} {other} NEW" in prep("inspect", new)

    grown = write_manifest(
        tmp_path / "m.csv", [("10.png", "ten"), ("12.png", "twelve")], ("image", "caption")
    )
    build_dataset(grown, new, append=True, media_root=pictures, **TINY)
    assert rows(new) == [1, 3, 7, 10, 12, 14]


def test_a_row_that_two_datasets_have_comes_once(data, pictures, tmp_path):
    more = [
        ("1.png", "one"),
        ("0.png", "zero again"),
        ("0.png", "nought"),
        ("2.png", "deux"),
        ("10.png", "two"),
    ]
    build_dataset(write_manifest(tmp_path / "m.csv", more), tmp_path / "more", media_root=pictures, **TINY)
    select_dataset(data, view := tmp_path / "view", view=True, where="row < 3")
    for out, values in ((data, range(8)), (tmp_path / "more", range(10, 14))):
        annotate(out, "rank", {"kind": "table", "table": out.name, "content": out.name}, list(values))
    assert "come once: 6" in prep("merge", view, tmp_path / "more", view, new := tmp_path / "new")
    assert [(one["source"], one["captions"], one["rows"]) for one in samples(new)] == [
        ("0.png", ["zero", "zero again"], [0, 8]),
        ("1.png", ["one"], [1]),
        ("2.png", ["two"], [2]),
        ("0.png", ["nought"], [12]),
        ("2.png", ["deux"], [13]),
        ("10.png", ["two"], [14]),
    ]
    assert columns(new, "rank")["rank"] == [0, 1, 2, 11, 12, 13] and "intact" in prep("verify", new)


def test_other_recipes_are_refused_and_nothing_is_written(data, other, tmp_path):
    prep("rewrite", other, tmp_path / "short", "--context-length", 9)
    assert "context_length is 77 and 9" in prep("merge", data, tmp_path / "short", tmp_path / "new", status=2)
    assert "two or more" in prep("merge", data, tmp_path / "new", status=2)
    assert "not empty" in prep("merge", data, data, other, status=2)
    assert not (tmp_path / "new").exists()
