"""The same for the second release, and for what it added."""

import shutil

import pytest
from PIL import Image

from tests.built import samples, snapshot, write_manifest
from tests.media import paint
from tests.released import usage
from tests.released.conftest import unpacked
from tests.released.test_datasets import (  # noqa: F401  these run again, on this release's files
    assert_same_batches,
    assert_same_dataset,
    test_a_grown_dataset_is_repaired_and_takes_no_row_twice,
    test_a_saved_loader_state_goes_on_with_the_same_batches,
    test_a_saved_processor_gives_the_same_inputs,
    test_released_scores_select,
    test_videos_keep_their_sides_of_a_split,
)
from tests.released.usage import LATER_BUILDS, build_arguments, command


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return unpacked("format-2", tmp_path_factory)


@pytest.mark.parametrize("name", ["mp4", "keep"])
def test_a_dataset_loads_to_the_same_batches(released, recorded, name, assert_same_batches):  # noqa: F811
    for way, batches in usage.loaded(released / name).items():
        assert_same_batches(batches, recorded["loaded"][name][way])


@pytest.mark.parametrize("name", LATER_BUILDS)
def test_a_dataset_is_mended_to_the_same_bytes_and_knows_its_rows(released, home, copy, name):
    out = copy(name)
    for gone in ("shards/000000.tar", "tables/000000.parquet"):
        (out / gone).unlink()
    command(*build_arguments(home, out, name, append=True))
    assert "is intact" in command("verify", out)
    for folder in ("shards", "indexes", "tables"):
        assert snapshot(out / folder) == snapshot(released / name / folder)


def test_a_killed_sweep_resumes(released, home, copy, assert_same_dataset):  # noqa: F811
    command(*build_arguments(home, out := copy("killed-gz"), "gz"))
    assert_same_dataset(out, released / "gz")


@pytest.mark.parametrize("gone", [["shards"], ["shards", "indexes"], ["indexes", "tables"]])
def test_a_repair_refuses_another_picture(home, copy, gone):
    out = copy("photos")
    for folder in gone:
        next(out.glob(f"{folder}/000000.*")).unlink()
    Image.fromarray(paint(7, 48, 32)).save(home / "later/photos/1.jpg")
    printed = command(*build_arguments(home, out, "photos"), status=1)
    assert ("1.jpg: it is not the media" if "shards" in gone else "media has changed") in printed


@pytest.mark.parametrize("folder", ["photos", "moved"])
def test_a_second_batch_with_the_same_names_is_added(home, copy, folder):
    out, batch = copy("photos"), shutil.move(home / "later/photos", home / "elsewhere")
    batch = shutil.move(batch, home / "later" / folder)
    for number in (2, 5):
        Image.fromarray(paint(number, 48, 32)).save(batch / f"{number}.jpg")
    for _ in range(2):
        command(*build_arguments(home, out, "photos", source=batch / "m.csv", append=True))
        assert [one["source"] for one in samples(out)[8:]] == ["2.jpg", "5.jpg"]


def test_old_spans_keep_their_clock_and_new_ones_get_the_players(home, copy):
    out, source = copy("sound-first"), home / "later/sound-first.csv"
    write_manifest(source, [("sound-first.mkv", caption, 1, 1.5) for caption in ("a wave", "another")])
    command(*build_arguments(home, out, "sound-first", append=True))
    # The picture starts after a second, at 12 frames a second.
    assert [one["frame_indices"][0] // 6 for one in samples(out)] == [2, 0]


def test_a_released_side_grows_without_the_other(released, home, copy):
    whole, out = copy("photos"), copy("train")
    record = out / "dataset.json"
    record.write_text(record.read_text().replace(str(usage.MADE_IN / "photos"), str(whole)))
    before = {one["source"] for one in samples(out)}
    source = write_manifest(
        home / "later/photos/more.csv", [(f"{n}.jpg", "more") for n in range(8)], ("image", "caption")
    )
    command(*build_arguments(home, out, "photos", source=source, append=True))
    assert 0 < len(before) < 8
    assert sorted(one["source"] for one in samples(out)) == sorted([*before] * 2)


def test_a_selection_takes_a_second_batch_with_the_names_of_what_it_dropped(home, copy):
    command("select", copy("photos"), out := home / "half", "--where", "row < 4")
    batch = shutil.move(home / "later/photos", home / "later/second")
    for number in range(8):
        Image.fromarray(paint(40 + number, 48, 32)).save(batch / f"{number}.jpg")
    command(*build_arguments(home, out, "photos", source=batch / "m.csv", append=True))
    assert [one["source"] for one in samples(out)[4:]] == [f"{number}.jpg" for number in range(8)]
