import base64
import re
import shutil
from io import BytesIO

import pytest
from PIL import Image

from prep import build_dataset
from prep.curate.rewrite import rewrite_dataset
from tests.built import samples, snapshot, write_manifest
from tests.commands import prep_here as prep
from tests.curate.planted import TINY, annotate, embed, score
from tests.curate.test_columns import columns
from tests.media import write_video
from tests.released import usage


def test_columns_become_captions_as_if_the_manifest_had_them(data, pictures, tmp_path):
    annotate(
        data, "written", {"kind": "caption", "model": "a/vlm"}, [["A"], [], None, [" ", "B"], *[["C"]] * 4]
    )
    score(data, [0.5] * 8)
    embed(data, list(range(8)))
    printed = prep("rewrite", data, new := tmp_path / "new", "--captions", "title", "written")
    assert "keep their captions: 1" in printed and "prep score" in printed
    assert [one["captions"] for one in samples(new)[:4]] == [
        ["Null", "Wieder null", "A"],
        ["Eins"],
        ["two"],
        ["Drei", "B"],
    ]
    assert samples(new)[0]["rows"] == [0, 8, 0]
    assert not (new / "scores").exists()
    assert columns(new, "a_model", "written", "id") == columns(data, "a_model", "written", "id")
    assert "intact" in prep("verify", new)

    rows = [(pictures / one["source"], text) for one in samples(new) for text in one["captions"]]
    fresh = build_dataset(write_manifest(tmp_path / "m.csv", rows), tmp_path / "fresh", **TINY).dataset
    for ours, theirs in zip(samples(new), samples(tmp_path / "fresh"), strict=True):
        assert ours["members"] | {"json": None} == theirs["members"] | {"json": None}
    names = "caption", "captions", "tokens"
    assert columns(new, *names) == columns(tmp_path / "fresh", *names)
    assert usage.info(new)["counts"]["tokens"] == fresh.counts.tokens


@pytest.mark.parametrize("storage", ["jpeg", "uint8", "float16"])
def test_another_tokenizer_and_back_gives_the_released_shards(released, tmp_path, storage):
    out, english, back = released / f"{storage}-uniform", tmp_path / "english", tmp_path / "back"
    assert rewrite_dataset(out, english, tokenizer="english").dataset.recipe.tokenizer == "english"
    assert samples(english)[0]["members"]["tokens.npy"] != samples(out)[0]["members"]["tokens.npy"]
    assert (english / "bpe.model").read_bytes() != (out / "bpe.model").read_bytes()
    rewrite_dataset(english, back, tokenizer=out)
    assert samples(back) == samples(out)
    assert usage.info(back)["counts"].items() >= usage.info(out)["counts"].items()


@pytest.mark.parametrize(
    ("flags", "named"),
    [((), "nothing to change"), (("--captions", "titel"), "title"), (("--captions", "views"), "not text")],
)
def test_wrong_options_are_explained_and_write_nothing(data, tmp_path, flags, named):
    assert named in prep("rewrite", data, tmp_path / "new", *flags, status=2)
    assert not (tmp_path / "new").exists()


def test_a_stopped_rewrite_says_so_and_is_finished_by_the_same_command(data, built, tmp_path):
    arguments = "rewrite", data, tmp_path / "new", "--captions", "label"
    columns(data, "label")
    (data / "shards/000002.tar").unlink()
    prep(*arguments, status=1)
    assert "`prep rewrite`" in prep("inspect", tmp_path / "new", status=1)
    shutil.copy(built / "shards/000002.tar", data / "shards")
    prep(*arguments)
    rewrite_dataset(data, tmp_path / "whole", captions="label")
    assert snapshot(tmp_path / "new") == snapshot(tmp_path / "whole")


def test_stored_clips_of_any_shape_and_length_are_rewritten_selected_and_shown(tmp_path):
    wide, tall = (
        write_video(tmp_path / "a.mp4", 24),
        write_video(tmp_path / "b.mp4", 9, size=(48, 96), first=99),
    )
    manifest = write_manifest(
        tmp_path / "m.csv", [(wide, "a", "x"), (tall, "b", "y")], ("video", "caption", "note")
    )
    build_dataset(manifest, tmp_path / "out", storage="mp4", resize="keep", size=48, workers=1)
    rewrite_dataset(tmp_path / "out", tmp_path / "new", captions="note")
    prep("select", tmp_path / "new", last := tmp_path / "last", "--dedup")
    assert [one["captions"] for one in samples(last)] == [["x"], ["y"]]
    assert [one["members"]["mp4"] for one in samples(last)] == [
        one["members"]["mp4"] for one in samples(tmp_path / "out")
    ]
    assert "intact" in prep("verify", last)
    prep("report", last)
    pictures = re.findall(r'base64,([^"]+)', (last / "report.html").read_text())[-2:]
    widths = [Image.open(BytesIO(base64.b64decode(picture))).width for picture in pictures]
    assert widths == [4 * 112, 3 * 56]  # frames of 112 pixels at most, at 8 a second, four to a row


def test_the_weights_of_the_old_captions_are_left_behind(data, tmp_path):
    annotate(data, "balance", {"kind": "balance", "captions": ["caption"]}, [0.5] * 8)
    assert "prep balance" in prep("rewrite", data, tmp_path / "new", "--captions", "title")
    assert not (tmp_path / "new/annotations/balance").exists()
