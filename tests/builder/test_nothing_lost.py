"""A command never removes or overwrites what it did not write, or cannot make again."""

import json
import os
import shutil
import threading

import pytest

from prep import PrepError, UsageError, build_dataset
from prep.dataset.reader import Selection
from prep.dataset.verify import verify_dataset
from prep.dataset.writer import ShardWriter
from prep.media.store import Draft
from tests.built import SMALL, SMALL_FLAGS, accounted_rows, reasons, samples, snapshot, write_manifest
from tests.commands import prep, prep_here

SETTINGS = SMALL | {"shard_size": 2}


@pytest.fixture
def source(videos, tmp_path):
    """Six videos in a folder that the test may move, and a file that is none."""
    (tmp_path / "media").mkdir()
    for number in range(6):
        shutil.copy(videos / f"{number}.mp4", tmp_path / "media")
    (tmp_path / "media/text.mp4").write_text("no video")
    return write_manifest(tmp_path / "m.csv", [(f"media/{n}.mp4", f"video {n}") for n in [*range(6), "text"]])


@pytest.fixture
def out(source):
    build_dataset(source, source.with_name("out"), **SETTINGS)
    return source.with_name("out")


def data_files(out):
    return {
        name: sha for name, sha in snapshot(out).items() if name.startswith(("shards", "indexes", "tables"))
    }


def problems(out):
    return list(verify_dataset(Selection(out)))


def spoil_the_first_sample(tar):
    with tar.open("r+b") as file:
        file.seek(600)
        file.write(b"spoiled")


@pytest.mark.parametrize("removed", [[], ["dataset.json"]])
def test_sound_shards_outlive_their_receipts_and_their_media(source, out, tmp_path, removed):
    before, counts = data_files(out), Selection(out).info.counts
    shutil.rmtree(tmp_path / "media")
    shutil.rmtree(out / "receipts")
    for name in removed:
        (out / name).unlink()
    printed = prep("build", source, out, *SMALL_FLAGS, "--shard-size", 2, "--quiet")
    assert "6 sound samples" in printed
    assert (data_files(out), problems(out)) == (before, [])
    assert Selection(out).info.counts.tokens == counts.tokens


@pytest.mark.parametrize(
    "harm",
    [
        lambda out: spoil_the_first_sample(out / "shards/000001.tar"),
        lambda out: os.remove(out / "shards/000001.tar"),
        lambda out: [os.remove(file) for file in out.glob("[it]*/000001.*")],
    ],
    ids=["sample", "tar", "index and table"],
)
def test_a_shard_that_cannot_be_mended_stays_until_its_media_is_back(source, out, tmp_path, harm):
    whole = snapshot(out)
    harm(out)
    assert problems(out)
    harmed = snapshot(out)
    (tmp_path / "media").rename(tmp_path / "away")
    with pytest.raises(PrepError, match=r"000001\.tar is left as it was.*2\.mp4.*--retry-rejected"):
        build_dataset(source, out, **SETTINGS)
    assert snapshot(out) == harmed
    (tmp_path / "away").rename(tmp_path / "media")
    build_dataset(source, out, **SETTINGS)
    assert snapshot(out) == whole


def test_a_repair_needs_only_the_media_of_the_damaged_samples(source, out, tmp_path):
    whole = snapshot(out)
    spoil_the_first_sample(out / "shards/000001.tar")
    assert problems(out)
    shutil.copy(tmp_path / "media/0.mp4", tmp_path / "media/3.mp4")
    build_dataset(source, out, **SETTINGS)
    assert snapshot(out) == whole


def test_a_resume_without_its_media_says_so_and_its_advice_works(source, out, tmp_path):
    for file in [out / "dataset.json", *out.glob("*/000002.*")]:
        file.unlink()
    (tmp_path / "moved").mkdir()
    (tmp_path / "media").rename(tmp_path / "moved/media")
    printed = prep("build", source, out, *SMALL_FLAGS, "--shard-size", 2, "--quiet")
    assert all(part in printed for part in ("2 rows is missing", "--retry-rejected"))
    assert "Nothing was left" not in printed
    with pytest.raises(UsageError, match="--retry-rejected") as refusal:
        build_dataset(source, out, media_root=tmp_path / "moved", **SETTINGS)
    assert "--append" not in str(refusal.value)
    build_dataset(source, out, media_root=tmp_path / "moved", retry_rejected=True, **SETTINGS)
    assert (reasons(out), accounted_rows(out)) == ({6: "not_media"}, list(range(7)))


def test_appending_after_a_move_adds_only_what_is_new(videos, out, tmp_path):
    moved, other = tmp_path / "moved", tmp_path / "other"
    shutil.copytree(tmp_path / "media", moved / "media")
    rows = [(f"media/{n}.mp4", f"video {n}") for n in range(6)]
    grown = write_manifest(moved / "m.csv", [*rows, ("media/0.mp4", "new", 0, 1)])
    with pytest.raises(UsageError, match="--append"):
        build_dataset(grown, out, **SETTINGS)
    assert build_dataset(grown, out, append=True, **SETTINGS).built == 1
    (other / "media").mkdir(parents=True)
    shutil.copy(videos / "9.mp4", other / "media/0.mp4")  # the same name and caption, and another video
    assert build_dataset(write_manifest(other / "m.csv", rows[:1]), out, append=True, **SETTINGS).built == 1


def test_another_reading_of_the_same_file_is_not_offered_as_an_append(source, out):
    with pytest.raises(UsageError, match="Restore those options"):
        build_dataset(source, out, caption_column="start", **SETTINGS)


def test_users_files_in_the_dataset_stay(source, out, videos):
    names = ["film.mp4.partial", "film.0123abcd.partial", "shards/000001.tar.partial", "plan/cuts/mine"]
    names += ["shards/000001.copy.0123abcd.partial", "plan/claims/mine", "receipts/000001.txt", "report.html"]
    for name in names:
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text("mine")
    edited = json.dumps(json.loads((out / "config.json").read_text()) | {"embed_dim": 512})
    (out / "config.json").write_text(edited)
    ours = [
        out / f"{name}.0123abcd.partial" for name in ("dataset.json", "shards/000001.tar", "plan/000.json")
    ]
    for draft in ours:
        draft.touch()

    more = write_manifest(source.with_name("more.csv"), [(videos / "7.mp4", "more")])
    [note] = build_dataset(more, out, append=True, **SETTINGS).notes
    assert "--output" in prep_here("report", out, status=2)
    assert {(out / name).read_text() for name in names} == {"mine"}
    assert ((out / "config.json").read_text(), len(samples(out))) == (edited, 7)
    assert "config.json was edited" in note
    assert not any(draft.exists() for draft in ours)
    (out / "config.json").unlink()
    build_dataset(more, out, **SETTINGS)
    assert problems(out) == []


def test_an_edited_list_that_must_change_stops_the_command_until_it_is_moved(source, out):
    (out / "rejected.jsonl").write_text("my notes")
    more = write_manifest(source.with_name("more.csv"), [("media/0.mp4", "more"), ("media/text.mp4", "more")])
    with pytest.raises(PrepError, match=r"rejected\.jsonl .* move it away"):
        build_dataset(more, out, append=True, **SETTINGS)
    assert ((out / "rejected.jsonl").read_text(), len(samples(out))) == ("my notes", 6)
    (out / "rejected.jsonl").unlink()
    build_dataset(more, out, append=True, **SETTINGS)
    assert (accounted_rows(out), problems(out)) == (list(range(9)), [])


def test_select_leaves_users_files_in_its_target(out, tmp_path):
    (mine := tmp_path / "new/tables/mine.parquet").parent.mkdir(parents=True)
    mine.write_text("mine")
    (tmp_path / "new/unfinished-selection-notes.txt").touch()
    assert "not empty" in prep_here("select", out, tmp_path / "new", status=2)
    (tmp_path / "new/unfinished-selection").touch()
    (stale := tmp_path / "new/tables/000009.parquet").touch()
    prep_here("select", out, tmp_path / "new")
    assert (mine.read_text(), stale.exists(), problems(tmp_path / "new")) == ("mine", False, [])


def test_a_second_writer_is_refused_while_a_select_runs(source, out, tmp_path, monkeypatch):
    printed, finish, new = [], ShardWriter.finish, tmp_path / "new"

    def meanwhile(writer):
        if not printed:
            printed.append(prep("select", out, new, "--where", "row > 3", status=2))
            printed.append(prep("build", source, new, status=2))
        return finish(writer)

    monkeypatch.setattr(ShardWriter, "finish", meanwhile)
    prep_here("select", out, new)
    assert "another select is running" in printed[0]
    assert (samples(new), problems(new)) == (samples(out), [])
    assert not (new / "plan/claims").exists()


def test_an_append_that_is_killed_at_any_write_verifies_and_carries_on(source, out, tmp_path, monkeypatch):
    more = write_manifest(source.with_name("more.csv"), [("media/0.mp4", "more"), ("media/text.mp4", "more")])
    moments, commit, alone = [], Draft.commit, threading.Lock()

    def copying(draft):
        with alone:
            commit(draft)
            moments.append(tmp_path / f"killed{len(moments)}")
            shutil.copytree(out, moments[-1], ignore=shutil.ignore_patterns("claims", "*.partial"))

    with monkeypatch.context() as patch:
        patch.setattr(Draft, "commit", copying)
        build_dataset(more, out, append=True, **SETTINGS)
    distinct = {json.dumps(snapshot(killed), sort_keys=True): killed for killed in moments}
    assert len(distinct) > 10
    for killed in distinct.values():
        assert problems(killed) == []
        assert len(list(Selection(killed).rejections())) == Selection(killed).info.counts.rejected
        build_dataset(more, killed, append=True, **SETTINGS)
        assert snapshot(killed) == snapshot(out)


@pytest.mark.parametrize(("lost", "named"), [("001.json", "001.json"), ("*", "000.json")])
def test_a_plan_that_lost_an_append_does_not_publish_less(source, out, lost, named):
    more = write_manifest(source.with_name("more.csv"), [("media/0.mp4", "more")])
    build_dataset(more, out, append=True, **SETTINGS)
    for file in (out / "plan").glob(lost):
        if file.suffix:
            file.unlink()
    with pytest.raises(PrepError, match=f"{named} is missing"):
        build_dataset(source, out, **SETTINGS)
    assert len(samples(out)) == 7


def test_a_mended_shard_has_the_samples_that_it_had(source, tmp_path):
    out = tmp_path / "out"
    (tmp_path / "media/3.mp4").rename(tmp_path / "3.mp4")
    (tmp_path / "media/3.mp4").write_text("no video yet")
    build_dataset(source, out, **SETTINGS)
    before = data_files(out)
    (tmp_path / "3.mp4").replace(tmp_path / "media/3.mp4")
    spoil_the_first_sample(out / "shards/000001.tar")
    assert problems(out)
    build_dataset(source, out, **SETTINGS)
    assert data_files(out) == before
    build_dataset(source, out, retry_rejected=True, **SETTINGS)
    assert (reasons(out), accounted_rows(out)) == ({6: "not_media"}, list(range(7)))


@pytest.mark.parametrize("name", ["shards/000004.tar", "tables/000004.parquet", "indexes/000004.npy"])
def test_a_users_file_where_a_shard_belongs_stays(source, out, name):
    (mine := out / name).write_text("mine")
    more = write_manifest(source.with_name("more.csv"), [("media/0.mp4", "more")])
    with pytest.raises(PrepError, match=f"{name} .*move it away"):
        build_dataset(more, out, append=True, **SETTINGS)
    assert mine.read_text() == "mine"
    mine.unlink()
    assert build_dataset(more, out, append=True, **SETTINGS).built == 1


def test_cut_clips_are_retried_where_their_media_has_moved_to(source, tmp_path):
    out, settings = tmp_path / "out", SETTINGS | {"cut": "scenes"}
    whole = build_dataset(source, out, **settings).built
    for file in [out / "dataset.json", *out.glob("*/000001.*")]:
        file.unlink()
    (tmp_path / "moved").mkdir()
    (tmp_path / "media").rename(tmp_path / "moved/media")
    build_dataset(source, out, **settings)
    assert "missing" in reasons(out).values()
    build_dataset(source, out, media_root=tmp_path / "moved", retry_rejected=True, **settings)
    assert (reasons(out), len(samples(out))) == ({6: "not_media"}, whole)


def test_a_retry_that_also_mends_a_shard_still_retries(source, tmp_path):
    out = tmp_path / "out"
    for number in (0, 1):
        (tmp_path / f"media/{number}.mp4").rename(tmp_path / f"{number}.mp4")
    build_dataset(source, out, **SETTINGS)
    for number in (0, 1):
        (tmp_path / f"{number}.mp4").rename(tmp_path / f"media/{number}.mp4")
        if number:
            (out / "shards/000001.tar").unlink()
        build_dataset(source, out, retry_rejected=True, **SETTINGS)
    assert reasons(out) == {6: "not_media"}


@pytest.mark.parametrize("removed", [["plan/000.json"], ["plan/000.json", "dataset.json", "receipts/*"]])
def test_shards_that_lost_their_plan_are_not_taken_for_those_of_another(source, out, removed):
    for file in [file for pattern in removed for file in out.glob(pattern)]:
        file.unlink()
    before = snapshot(out)
    with pytest.raises(PrepError, match=r"000\.json is missing"):
        build_dataset(source, out, **SETTINGS | {"size": 32})
    assert snapshot(out) == before


@pytest.mark.parametrize("text", ["[1]", '{"config.json": 1}'])
def test_a_damaged_journal_vouches_for_nothing(out, text):
    (out / "unfinished-commit.json").write_text(text)
    (out / "config.json").write_text("{}")
    [problem] = problems(out)
    assert "config.json is damaged" in problem


def test_verify_does_not_advise_removing_what_nothing_writes_again(out, tmp_path):
    prep_here("select", out, new := tmp_path / "new")
    for folder in (out, new):
        (folder / "config.json").write_text("{}")
    assert ["Remove it" in problems(folder)[0] for folder in (out, new)] == [True, False]
