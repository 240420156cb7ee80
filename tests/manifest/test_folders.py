import json

import pytest
from PIL import Image

from prep import UsageError, build_dataset
from tests.built import SMALL, numbers, reasons, samples
from tests.manifest.reading import manifest, put, put_tar, read
from tests.media import paint, write_video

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


def test_a_folder_that_is_named_after_a_file_does_not_part_it_from_its_caption(tmp_path):
    put(tmp_path, {"a.mp4": "", "a.out/b.jpg": "", "a.out/b.txt": "two", "a.txt": "one"})
    assert sorted(row[:2] for row in read(tmp_path)) == [("a.mp4", "one"), ("a.out/b.jpg", "two")]


def test_hugging_face_metadata(tmp_path):
    put(tmp_path, {"metadata.csv": "file_name,text\na.mp4,one\n", "a.mp4": ""})
    assert read(tmp_path) == [("a.mp4", "one", None, None)]


def test_a_folder_without_captions_says_what_it_lacks(tmp_path):
    with pytest.raises(UsageError, match=r"\.txt, \.srt or \.vtt"):
        read(put(tmp_path, {"a.mp4": ""}).parent)


def test_each_cue_is_a_clip_without_its_tags(tmp_path):
    put(tmp_path, {"a.mp4": "", "a.srt": SRT})
    assert read(tmp_path) == [("a.mp4", "Tom & Jerry", 1, 2.5), ("a.mp4", "42", 3, 4)]


def test_a_cue_with_broken_times_does_not_join_the_one_before(tmp_path):
    put(tmp_path, {"a.mp4": "", "a.srt": SRT.replace("00:00:03,000 --> 00:00:04,000", "00:00")})
    assert read(tmp_path) == [("a.mp4", "Tom & Jerry", 1, 2.5), "malformed_row"]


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
    build_dataset(put_tar(tmp_path / "tars/00000.tar", members).parent, tmp_path / "out", **SMALL)
    [sample] = samples(tmp_path / "out")
    assert (sample["captions"], numbers(sample)) == (["one"], [106, 118, 130, 142])
    assert reasons(tmp_path / "out") == {1: "missing"}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a.0.mp4 a.0.txt a.1.txt a.1.mp4", [("a.0.mp4", "a.0.txt"), ("a.1.mp4", "a.1.txt")]),
        ("a.mp4 a.txt a.1.mp4 a.1.mp4.txt", [("a.mp4", "a.txt"), ("a.1.mp4", "a.1.mp4.txt")]),
        ("a.0.mp4 a.1.mp4 a.1.txt a.1.small.jpg", ["empty_caption", ("a.1.mp4", "a.1.txt")]),
        ("a.0.txt a.1.mp4 a.1.txt", ["missing", ("a.1.mp4", "a.1.txt")]),
        ("a.0.mp4 a.0.en.txt a.1.mp4 a.1.en.txt", [("a.0.mp4", "a.0.en.txt"), ("a.1.mp4", "a.1.en.txt")]),
        ("a.thumb.jpg a.mp4 a.en.txt", [("a.mp4", "a.en.txt")]),
        ("a.video.mp4 a.caption.txt", [("a.video.mp4", "a.caption.txt")]),
        ("a.jpg a.mp4 a.preview.mp4 a.txt", [("a.mp4", "a.txt")]),
    ],
)
def test_a_dot_in_a_tar_is_part_of_a_key_or_of_an_extension(tmp_path, names, expected):
    rows = read(put_tar(tmp_path / "0.tar", {name: name for name in names.split()}))
    assert [
        row if isinstance(row, str) else (row[0].removeprefix("0.tar/"), row[1]) for row in rows
    ] == expected


def test_a_sample_of_numbered_pictures_is_not_taken_for_its_first_unasked(tmp_path):
    source = put_tar(tmp_path / "0.tar", {"a.0.jpg": "", "a.1.jpg": "", "a.txt": "one"})
    [row] = manifest(source).rows()
    assert "--layout tars" in row.message
    assert read(source, layout="tars") == [("0.tar/a.0.jpg", "one", None, None)]


def test_a_tar_gives_one_frame_by_default_only_when_it_holds_nothing_but_stills(tmp_path):
    Image.fromarray(paint(1)).save(tmp_path / "a.jpg")
    still = {"0.jpg": (tmp_path / "a.jpg").read_bytes(), "0.json": '{"url": "photo", "caption": "one"}'}
    video = {"1.mp4": write_video(tmp_path / "a.mp4").read_bytes(), "1.txt": "two"}
    options = {name: value for name, value in SMALL.items() if name != "frames"}
    for frames, members in [(1, still), (8, still | video)]:
        build_dataset(put_tar(tmp_path / f"{frames}.tar", members), tmp_path / str(frames), **options)
        assert {len(sample["frame_indices"]) for sample in samples(tmp_path / str(frames))} == {frames}


def test_our_own_shards_are_refused_with_what_to_do(tmp_path):
    write_video(tmp_path / "a.mp4")
    build_dataset(put(tmp_path, {"m.csv": "video,caption\na.mp4,one\n"}), out := tmp_path / "out", **SMALL)
    for source in (out, out / "shards", out / "shards/000000.tar"):
        with pytest.raises(UsageError, match=r"000000\.tar.*`prep select`.*original media"):
            manifest(source)
    alike = {"0.jpg": "", "0.txt": "one", "0.tokens.npy": ""}
    assert read(put_tar(tmp_path / "other.tar", alike)) == [("other.tar/0.jpg", "one", None, None)]


def test_files_that_only_resemble_a_caption_file_are_not_taken_for_one(tmp_path):
    files = {"a.mp4": "", "a.1.txt": "no", "a.backup.srt": SRT, "b.mp4": "", "b.jpg": "", "b.txt": "one"}
    put(tmp_path, files | {"old_metadata.csv": "file_name,text\na.mp4,no\n", "README.txt": "no"})
    assert read(tmp_path) == ["empty_caption", ("b.mp4", "one", None, None)]


def test_a_folder_of_frames_is_a_clip_in_the_order_of_their_numbers(tmp_path):
    for kind in ("bmp", "jpg", "png"):
        (clip := tmp_path / "in" / kind / "clip").mkdir(parents=True)
        for number in range(12):
            Image.fromarray(paint(number)).save(clip / f"f{number}.{kind}")
    put(tmp_path / "in", {"mixed/clip/f1.jpg": "", "mixed/clip/flow_1.jpg": "", "torn/clip/1.jpg": "no"})
    build_dataset(tmp_path / "in", out := tmp_path / "out", layout="frames", frame_rate=4, **SMALL)
    found = [(sample["captions"], numbers(sample), sample["end"]) for sample in samples(out)]
    assert found == [([kind], [1, 4, 7, 10], 3) for kind in ("bmp", "jpg", "png")]
    assert reasons(out) == {2: "unsupported", 4: "damaged"}


def test_pictures_that_pillow_reads_are_built_and_others_are_rejected(tmp_path):
    kinds = ["jp2", "pcx", "ppm", "qoi", "sgi", "tga"]
    put(tmp_path / "in", {f"{kind}.txt": kind for kind in [*kinds, "z"]} | {"z.jxl": b"\xff\x0a" + bytes(99)})
    for number, kind in enumerate(kinds):
        Image.fromarray(paint(number)).save(tmp_path / "in" / f"{kind}.{kind}")
    options = {name: value for name, value in SMALL.items() if name != "frames"}
    build_dataset(tmp_path / "in", out := tmp_path / "out", **options)
    assert [numbers(sample) for sample in samples(out)] == [[number] for number in range(len(kinds))]
    assert reasons(out) == {len(kinds): "not_media"}
