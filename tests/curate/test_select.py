import shutil

import duckdb
import numpy as np
import pytest

from prep import Loader, build_dataset
from tests.built import SMALL, frames, samples, write_manifest
from tests.commands import prep_here as prep
from tests.media import write_video
from tests.references import ffmpeg


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """Two spans of each of ten moving videos, then a still grey one."""
    folder = tmp_path_factory.mktemp("curate")
    # A video's name draws its side of a split, so no name holds the folder, which differs from run to run.
    names = [write_video(folder / f"{n}.mp4", first=100 * n).name for n in range(10)]
    rows = [(name, f"video {n}", at, at + 1) for n, name in enumerate(names) for at in (0, 1)]
    ffmpeg("-f", "lavfi", "-i", "color=0x404040:s=64x64:d=3", "-pix_fmt", "yuv420p", folder / "grey.mp4")
    build_dataset(
        write_manifest(folder / "m.csv", [*rows, ("grey.mp4", "grey")]),
        folder / "out",
        shard_size=6,
        storage="uint8",
        **SMALL,
    )
    return folder / "out"


def test_the_table_measures_the_stored_frames(out):
    rows = duckdb.sql(f"SELECT key, duration, brightness, motion FROM '{out}/tables/*.parquet'").fetchall()
    for (key, duration, brightness, motion), sample in zip(rows, samples(out), strict=True):
        luma = frames(sample) @ [0.299, 0.587, 0.114] / 255
        assert (key, duration) == (sample["key"], sample["end"] - sample["start"])
        assert (brightness, motion) == pytest.approx(
            (luma.mean(), np.abs(np.diff(luma, axis=0)).mean()), abs=0.02
        )


def test_where_copies_the_bytes_and_keeps_the_keys(out, tmp_path):
    assert "Kept 10 of 21" in prep("select", out, tmp_path, "--where", "motion > 0.01 and start < 0.5")
    assert samples(tmp_path) == samples(out)[:20:2]
    assert "intact" in prep("verify", tmp_path)
    assert sum(len(batch["keys"]) for batch in Loader(tmp_path, batch_size=4, evaluate=True)) == 10


def test_a_split_keeps_each_video_on_one_side(out, tmp_path):
    sides = []
    for side in ("train", "val"):
        prep("select", out, tmp_path / side, "--split", side, "--val-share", 0.5)
        sides.append([sample["source"] for sample in samples(tmp_path / side)])
    assert not set(sides[0]) & set(sides[1])
    assert len(sides[0]) + len(sides[1]) == 21


@pytest.mark.parametrize(
    ("where", "status", "named"),
    [
        ("score > 0", 2, "prep score"),
        ("moton > 0", 2, "motion"),
        ("motion", 2, "true or false"),
        ("motion > 9", 1, "--where"),
    ],
)
def test_a_wrong_condition_is_explained_and_writes_nothing(out, tmp_path, where, status, named):
    assert named in prep("select", out, tmp_path / "new", "--where", where, status=status)
    assert not (tmp_path / "new").exists()


def test_dedup_keeps_the_largest_copy_of_each_real_clip(corpus, tmp_path):
    originals, rows = sorted(corpus.glob("clips/*"), key=lambda clip: clip.stat().st_size), []
    del originals[-6:-1]  # They take long, and are H.264 in MP4 like many others. The largest is HEVC.
    for clip in originals:
        copy = tmp_path / f"{clip.stem}.mp4"
        smaller = ("-vf", "scale=trunc(iw/5)*2:trunc(ih/5)*2:flags=area", "-preset", "ultrafast")
        ffmpeg(
            "-skip_loop_filter", "all", "-threads", "1", "-i", clip, "-an", *smaller, "-threads", "1", copy
        )
        rows += [(copy, "a copy"), (clip, "the original")]
    build_dataset(write_manifest(tmp_path / "m.csv", rows), tmp_path / "out")
    prep("select", tmp_path / "out", tmp_path / "new", "--dedup")
    assert [sample["source"] for sample in samples(tmp_path / "new")] == list(map(str, originals))


def test_a_selection_keeps_the_count_of_cpu_fallbacks(out, tmp_path):
    file = shutil.copytree(out, tmp_path / "out") / "dataset.json"
    file.write_text(file.read_text().replace('"cpu_fallbacks": 0', '"cpu_fallbacks": 3'))
    assert "3 samples were left to PyAV" in prep(
        "select", file.parent, tmp_path / "new", "--where", "row > 0"
    )
