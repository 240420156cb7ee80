import shutil

import pytest

from prep import Recipe, build_dataset
from prep.builder import task
from prep.builder.plan.tasks import MediaTask, PlannedSample
from prep.builder.runner import TaskSettings
from prep.media.ref import MediaRef
from tests.built import SMALL, numbers, reasons, samples, write_manifest
from tests.references import ffmpeg


def spans(out):
    return [(round(sample["start"], 2), round(sample["end"], 2)) for sample in samples(out)]


def test_windows_slide_through_each_span(videos, tmp_path):
    rows = [(videos / "1.mp4", "whole"), (videos / "2.mp4", "half", 1, 2), ("absent.mp4", "none")]
    cut = {"cut": "window", "window": 1, "stride": 0.5, "min_clip": 1}
    build_dataset(write_manifest(tmp_path / "m.csv", rows), out := tmp_path / "out", **cut, **SMALL)
    assert spans(out) == [(0, 1), (0.5, 1.5), (1, 2), (1, 2)]
    assert [numbers(sample)[0] for sample in samples(out)] == [103, 115, 127, 227]
    assert [sample["rows"] for sample in samples(out)] == [[0], [0], [0], [1]]
    assert reasons(out) == {2: "missing"}


def test_clips_that_were_cut_in_one_file_are_not_taken_from_its_replacement(videos, tmp_path):
    source, out = write_manifest(tmp_path / "m.csv", [("a.mp4", "a")]), tmp_path / "out"
    flags = {"cut": "window", "window": 1, "shard_size": 1, **SMALL}
    shutil.copy(videos / "1.mp4", tmp_path / "a.mp4")
    build_dataset(source, out, part="0/2", **flags)
    shutil.copy(videos / "2.mp4", tmp_path / "a.mp4")
    build_dataset(source, out, **flags)
    assert [numbers(sample)[0] for sample in samples(out)] == [103]
    assert reasons(out) == {0: "bad_span"}
    build_dataset(source, out, append=True, **flags)
    assert [(sample["rows"], numbers(sample)[0]) for sample in samples(out)[1:]] == [([1], 203), ([1], 227)]


@pytest.mark.parametrize(("new", "reason"), [("1.mp4", None), ("2.mp4", "unreadable")])
def test_a_file_that_is_replaced_once_it_has_its_id_gives_nothing(videos, tmp_path, monkeypatch, new, reason):
    path, cut_spans = shutil.copy(videos / "1.mp4", str(tmp_path / "a.mp4")), task.cut_spans

    def replacing(*arguments, **options):
        shutil.copy(videos / new, path)
        return cut_spans(*arguments, **options)

    monkeypatch.setattr(task, "cut_spans", replacing)
    work = MediaTask(MediaRef(path), [PlannedSample("a", None, None, [0], [""], ["{}"], clip=None)])
    settings = TaskSettings(Recipe(cut="window", window=1), None, "pyav", "cpu")
    [(_, result)] = task.run_task(work, settings, lambda: None)
    assert getattr(result, "reason", None) == reason


def test_scenes_are_cut_where_the_picture_changes_and_kept_within_their_lengths(tmp_path):
    scenes = (
        "testsrc2=s=160x90:d=2[a];smptebars=s=160x90:d=0.4[b];rgbtestsrc=s=160x90:d=4[c];[a][b][c]concat=3"
    )
    ffmpeg("-filter_complex", scenes, "-pix_fmt", "yuv420p", tmp_path / "a.mp4")
    source = write_manifest(tmp_path / "m.csv", [("a.mp4", "three scenes")])
    build_dataset(source, tmp_path / "all", cut="scenes", **SMALL)
    assert spans(tmp_path / "all") == [(0, 2), (2, 2.4), (2.4, 6.4)]
    build_dataset(source, tmp_path / "bounded", cut="scenes", min_clip=1, max_clip=2, **SMALL)
    assert spans(tmp_path / "bounded") == [(0, 2), (2.4, 4.4), (4.4, 6.4)]


def test_real_cuts_are_those_of_the_ffmpeg_command(corpus, tmp_path):
    path = corpus / "clips/bikes_cuts.mp4"
    printed = ffmpeg(
        "-i", path, "-vf", r"select=gt(scene\,0.2),metadata=print:file=-", "-f", "null", "-"
    ).decode()
    cuts = [round(float(word[9:]), 2) for word in printed.split() if word.startswith("pts_time:")]
    build_dataset(
        write_manifest(tmp_path / "m.csv", [(path, "bikes")]), tmp_path / "out", cut="scenes", **SMALL
    )
    assert len(cuts) >= 4
    assert [start for start, _ in spans(tmp_path / "out")] == [0, *cuts]
