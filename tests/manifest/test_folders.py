import json
import tarfile
from io import BytesIO

import pytest

from prep import UsageError, build_dataset
from tests.built import SMALL, numbers, reasons, samples
from tests.manifest.reading import put, read
from tests.media import write_video

SRT = (
    "1\r\n00:00:01,000 --> 00:00:02,500\r\n<i>Tom &amp;</i>\r\n{\\an8}Jerry\r\n\r\n"
    "2\r\n00:00:03,000 --> 00:00:04,000\r\n42\r\n"
)
ROLLING = """WEBVTT
Kind: captions

00:00.000 --> 00:02.000 align:start
\x20
so<00:00:00.500><c> today</c>

00:02.000 --> 00:02.010
so today
\x20

00:02.010 --> 00:04.000
so today
we<00:00:02.500><c> cook</c>

00:04.000 --> 00:06.000
we cook
some rice
"""


def test_text_files_beside_media(tmp_path):
    put(
        tmp_path,
        {"a.mp4": "", "a.txt": "one", "sub/b.JPG": "", "sub/b.TXT": "\ufefftwo", "c.mp4": "", "._a.mp4": ""},
    )
    assert read(tmp_path) == [("a.mp4", "one", None, None), "empty_caption", ("sub/b.JPG", "two", None, None)]


def test_hugging_face_metadata(tmp_path):
    put(tmp_path, {"metadata.csv": "file_name,text\na.mp4,one\n", "a.mp4": ""})
    assert read(tmp_path) == [("a.mp4", "one", None, None)]


def test_a_folder_without_captions_says_what_it_lacks(tmp_path):
    with pytest.raises(UsageError, match=r"\.txt, \.srt or \.vtt"):
        read(put(tmp_path, {"a.mp4": ""}).parent)


def test_each_cue_is_a_clip_without_its_tags(tmp_path):
    put(tmp_path, {"a.mp4": "", "a.srt": SRT})
    assert read(tmp_path) == [("a.mp4", "Tom & Jerry", 1, 2.5), ("a.mp4", "42", 3, 4)]


def test_rolling_captions_are_not_repeated_and_merge_up_to_a_length(tmp_path):
    put(tmp_path, {"a.webm": "", "a.en.vtt": ROLLING, "a.de.srt": SRT})
    assert read(tmp_path) == ["malformed_row"]  # two languages, and none chosen
    assert [row[1:] for row in read(tmp_path, language="en")] == [
        ("so today", 0, 2.01),
        ("we cook", 2.01, 4),
        ("some rice", 4, 6),
    ]
    assert [row[1:] for row in read(tmp_path, language="en", merge_cues=5)] == [
        ("so today we cook", 0, 4),
        ("some rice", 4, 6),
    ]


def test_real_subtitles(corpus):
    rows = read(corpus / "annotations/film_office.vtt", media_root=str(corpus / "clips"))
    assert (len(rows), rows[2][1:]) == (5, ("Tell me, is the lord of the universe in?", 1.5, 2.999))


def test_video2dataset_tars_are_not_cut_again_and_failed_rows_are_rejected(tmp_path):
    members = {
        "0.json": json.dumps({"url": "first", "clips": [[30, 32]], "status": "success"}).encode(),
        "0.mp4": write_video(tmp_path / "a.mp4", first=100).read_bytes(),
        "0.txt": b"one",
        "1.json": json.dumps({"caption": "two", "status": "failed_to_download"}).encode(),
    }
    (folder := tmp_path / "tars").mkdir()
    with tarfile.open(folder / "00000.tar", "w") as tar:
        for name, data in members.items():
            (info := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(info, BytesIO(data))
    build_dataset(folder, tmp_path / "out", **SMALL)
    [sample] = samples(tmp_path / "out")
    assert (sample["captions"], numbers(sample)) == (["one"], [106, 118, 130, 142])
    assert reasons(tmp_path / "out") == {1: "missing"}
