"""What the release wrote keeps opening, loading and resuming, and the same inputs give the same shards."""

import json
from io import BytesIO

import numpy as np
import pyarrow.parquet
import pytest

import prep
from tests.built import frames, rejected, samples, snapshot
from tests.released import usage
from tests.released.usage import BUILDS, SELECTION, build_arguments, command, info, keys

STORED = ["jpeg-uniform", "uint8-uniform", "float16-uniform"]
FINISHED = [*STORED, "scored", "selected", "jpeg-uniform-grown"]


def assert_same_content(out, expected):
    for ours, theirs in zip(samples(out), samples(expected), strict=True):
        assert list(ours["members"]) == list(theirs["members"])
        assert ours | {"members": None} == theirs | {"members": None}
        assert ours["members"]["txt"] == theirs["members"]["txt"]
        tokens = (np.load(BytesIO(sample["members"]["tokens.npy"])) for sample in (ours, theirs))
        np.testing.assert_array_equal(*tokens, strict=True)
        pixels, wanted = frames(ours), frames(theirs)
        assert (pixels.shape, pixels.dtype) == (wanted.shape, wanted.dtype)
        three_levels = 3 if wanted.dtype == np.uint8 else 0.045
        assert np.abs(pixels.astype(float) - wanted).mean() < three_levels


@pytest.fixture
def assert_same_dataset(recorded):
    def check(out, expected):
        assert "is intact" in command("verify", out)
        assert info(out)["counts"].items() >= info(expected)["counts"].items()
        lines = [[(line["row"], line["reason"]) for line in rejected(one)] for one in (out, expected)]
        assert lines[0] == lines[1]
        assert_same_content(out, expected)
        if usage.libraries() == recorded["libraries"]:
            for folder in ("shards", "indexes"):
                assert snapshot(out / folder) == snapshot(expected / folder)
            # A table's bytes depend on the library that writes Parquet, so its values are compared.
            ours, theirs = (pyarrow.parquet.read_table(one / "tables") for one in (out, expected))
            assert ours.select(theirs.column_names).to_pylist() == theirs.to_pylist()

    return check


@pytest.fixture
def assert_same_batches(recorded):
    def check(batches, expected):
        exact = ["keys", "ids", "shape"] + ["sha256"] * (usage.libraries() == recorded["libraries"])
        for ours, theirs in zip(batches, expected, strict=True):
            assert {name: ours[name] for name in exact} == {name: theirs[name] for name in exact}
            assert ours["means"] == pytest.approx(theirs["means"], abs=0.045)

    return check


@pytest.mark.parametrize("name", FINISHED)
def test_a_dataset_opens_verifies_and_reports(released, name, tmp_path):
    out, before = released / name, snapshot(released / name)
    shown = json.loads(command("inspect", out, "--json"))
    for part in ("counts", "recipe"):
        assert shown[part].items() >= info(out)[part].items()
    assert f"is intact: {len(samples(out))} samples" in command("verify", out)
    command("report", out, "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(sample["captions"][0] in page for sample in samples(out))
    assert ("tiny-clip" in page) == (name in ("scored", "selected"))
    assert snapshot(out) == before


@pytest.mark.parametrize("name", FINISHED)
def test_a_dataset_loads_to_the_same_batches(released, recorded, name, assert_same_batches):
    for way, batches in usage.loaded(released / name).items():
        assert_same_batches(batches, recorded["loaded"][name][way])


def test_a_saved_loader_state_goes_on_with_the_same_batches(released, recorded, assert_same_batches):
    assert_same_batches(
        usage.resumed(released / "jpeg-uniform-grown", recorded["state"]), recorded["resumed"]
    )


@pytest.mark.parametrize("name", ["processor", "jpeg-uniform"])
def test_a_saved_processor_gives_the_same_inputs(released, recorded, name, assert_same_batches):
    assert_same_batches(usage.processed(released, released / name), recorded["processed"][name])


@pytest.mark.parametrize("name", FINISHED)
def test_a_selection_copies_the_samples(released, name, tmp_path):
    command("select", released / name, tmp_path / "new", "--where", "row > 0")
    assert samples(tmp_path / "new") == [one for one in samples(released / name) if one["rows"][0] > 0]
    assert "is intact" in command("verify", tmp_path / "new")


@pytest.mark.parametrize("name", ["scored", "selected"])
def test_released_scores_select(released, name, tmp_path):
    rows = pyarrow.parquet.read_table(released / name / "scores").sort_by("score").to_pylist()
    bar = (rows[-3]["score"] + rows[-2]["score"]) / 2
    command("select", released / name, tmp_path / "best", "--where", f"score > {bar}")
    assert sorted(keys(tmp_path / "best")) == sorted(row["key"] for row in rows[-2:])


@pytest.mark.parametrize("name", ["spellings", "tars-grown"])
def test_videos_keep_their_sides_of_a_split(released, recorded, name, tmp_path):
    assert usage.sides(released / name, tmp_path) == recorded["sides"][name]


def test_an_unfinished_selection_is_finished(released, copy, assert_same_dataset):
    out = copy("killed-selection")
    command("select", copy("scored"), out, *SELECTION)
    assert_same_dataset(out, released / "selected")
    assert not [*out.rglob("*.partial"), *out.glob("unfinished*")]


@pytest.mark.parametrize("name", BUILDS)
def test_a_fresh_build_gives_the_same_shards(released, home, name, assert_same_dataset):
    command(*build_arguments(home, home / "out", name))
    assert_same_dataset(home / "out", released / name)


@pytest.mark.parametrize(
    ("name", "like"),
    [
        ("killed", "jpeg-uniform"),
        ("killed-tars", "tars"),
        ("killed-windows", "windows"),
        ("stopped", "jpeg-uniform"),
    ],
)
def test_an_interrupted_build_resumes_and_grows(released, home, copy, name, like, assert_same_dataset):
    out = copy(name)
    whole = {shard: shard.stat().st_mtime_ns for shard in out.glob("shards/*.tar")}
    printed = command(*build_arguments(home, out, like))
    assert "Waiting" not in printed
    assert whole and whole == {shard: shard.stat().st_mtime_ns for shard in whole}, "a shard was built again"
    assert_same_dataset(out, released / like)
    assert not [*out.rglob("*.partial"), *out.glob("plan/claims/*")]
    if name != "stopped":
        usage.grow(home, out, like)
        assert_same_dataset(out, released / f"{like}-grown")


@pytest.mark.parametrize(("name", "like"), [*zip(STORED, STORED, strict=True), ("scored", "jpeg-uniform")])
def test_a_dataset_is_repaired_appended_to_and_retried(released, home, copy, name, like, assert_same_dataset):
    out = copy(name)
    (out / "shards/000001.tar").unlink()
    assert "000001.tar" in command("verify", out, status=1)
    usage.grow(home, out, like)
    assert_same_dataset(out, released / f"{like}-grown")


def test_a_grown_dataset_is_repaired_and_takes_no_row_twice(released, home, copy, assert_same_dataset):
    out = copy("jpeg-uniform-grown")
    # The first shard once rejected the row that the last one holds, and must go on leaving it out.
    for shard in info(out)["shards"]:
        (out / "shards" / shard["name"]).unlink()
    usage.grow(home, out, "jpeg-uniform")
    assert_same_dataset(out, released / "jpeg-uniform-grown")


def test_a_retry_from_python_builds_only_what_can_pass(released, home, copy):
    out = copy("jpeg-uniform")
    (home / "late/late.mp4").rename(home / "media/late.mp4")
    settings = usage.SMALL | {"tokenizer": home / "tokenizer", "retry_rejected": True}
    assert prep.build_dataset(home / "media/clips.csv", out, **settings).built == 1
    assert samples(out)[:-1] == samples(released / "jpeg-uniform")
    assert samples(out)[-1]["source"] == "late.mp4"
    assert {line["reason"] for line in rejected(out)} == {"not_media", "empty_caption"}
