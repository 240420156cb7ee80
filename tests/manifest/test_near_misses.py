"""Files that resemble a layout and are not it, and media that resemble a row's and are not."""

import io
import json
import tarfile

import pytest

from prep import UsageError
from tests.manifest.reading import manifest, put, put_tar, read

WHOLE, CUT = ("a", "right", None, None), ("a", "right", 2, 4)
ROW = {"video_id": "a", "caption": "right"}
SPAN = {"start": 2, "end": 4}

# By the layout that it resembles: a file's content, and its one row or the words of its refusal.
NEAR_MISSES = {
    "webvid with a caption": ("video_id,name,caption,start,end\na,wrong,right,2,4\n", CUT),
    "webvid with a description": ("VideoID,Name,Description\na,wrong,right\n", WHOLE),
    "webvid with times": ("videoid,name,start,end\na,right,2,4\n", CUT),
    "webvid with milliseconds": (
        "videoid,name,start_ms,end_ms\na,right,2,4\n",
        "times in 'start_ms', 'end_ms'",
    ),
    "panda70m with a date": ("video_id,url,timestamp,caption,start,end\na,,2020-01-02,right,2,4\n", CUT),
    "internvid without an end": ("YoutubeID,Start_timestamp,Caption\na,2,right\n", "no end"),
    "activitynet with one sentence": ([{"video_id": "a", "timestamps": 9, "sentences": "right"} | SPAN], CUT),
    "activitynet under a note": ({"about": {"title": "wrong"}, "data": [ROW]}, WHOLE),
    "youcook2 with labels": (
        {"database": {"a": {"annotations": [{"segment": [2, 4], "label": "x"}]}}},
        "no caption",
    ),
    "howto100m with a caption": ("video_id,start,end,text,caption\na,2,4,wrong,right\n", CUT),
    "howto100m with a URL": ("video_id,start,end,text,url\n,2,4,right,a\n", CUT),
    "vatex with other captions": ([{"videoID": "a", "captions": ["right"]} | SPAN], CUT),
    "msrvtt with timed captions": ({"videos": [{"video_id": "a"}], "sentences": [ROW | SPAN]}, CUT),
    "msrvtt without references": (
        {"videos": [{"n": 1}], "sentences": [{"video": "a", "text": "right"}]},
        WHOLE,
    ),
    "coco with boxes": (
        {"images": [{"id": 1, "file_name": "a"}], "annotations": [{"image_id": 1}]},
        "no caption",
    ),
    "cc3m with names": ("a.mp4\thttp://127.0.0.1:1/a.mp4\n", "no header"),
    "openvid with times": ("video,caption,aesthetic score,motion score,start,end\na,right,1,1,2,4\n", CUT),
    "datajuicer with frames": ([ROW | {"images": ["1.jpg", "2.jpg"]}], WHOLE),
    "datajuicer with a count": ("id,images,text\na,3,right\n", WHOLE),
    "flickr8k with a numbered id": ("id,text\na#1,right\n", ("a#1", "right", None, None)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_file_that_resembles_a_layout_is_read_for_what_it_is(tmp_path, name):
    content, expected = NEAR_MISSES[name]
    path = put(tmp_path, {"m.csv": content} if isinstance(content, str) else {"m.json": json.dumps(content)})
    if isinstance(expected, str):
        with pytest.raises(UsageError, match=expected):
            read(path)
    else:
        assert read(path, locate=False) == [expected]


def test_naming_the_caption_column_does_not_lose_the_times(tmp_path):
    path = put(tmp_path, {"m.csv": "video_id,label,start,end\na,right,2,4\n"})
    assert read(path, locate=False, caption_column="label") == [CUT]


@pytest.mark.parametrize(
    ("table", "files", "expected"),
    [
        ("video,url,caption\na.mp4,s3://b/a.mp4,x", "a.jpg", "s3://b/a.mp4"),
        ("video,url,caption\na.mp4,s3://b/a.mp4,x", "a.jpg a.webm", "a.webm"),
        ("id,url,caption\na,s3://b/a.mp4,x", "a.jpg", "s3://b/a.mp4"),
        ("video_id,caption\na,x", "a.jpg", "missing"),
        ("clip_id,caption\na,x", "a.jpg", "missing"),
        ("image,url,caption\na.jpg,s3://b/a.jpg,x", "a.mp4", "s3://b/a.jpg"),
        ("image_id,caption\na,x", "a.jpg a.mp4", "a.jpg"),
        ("file_name,coco_url,caption\na.mp4,,x", "a.jpg", "missing"),
        ("id,caption\na,x", "a.jpg", "a.jpg"),
        ('{"a": {"caption": "x"}}', "a.jpg", "a.jpg"),
    ],
)
def test_a_video_and_its_thumbnail_never_stand_in_for_each_other(tmp_path, table, files, expected):
    [row] = manifest(put(tmp_path, {"m": table} | dict.fromkeys(files.split(), ""))).rows()
    assert (getattr(row, "reason", None) or row.media.location.removeprefix(f"{tmp_path}/")) == expected


def test_in_a_tar_the_plain_name_wins_over_a_longer_one(tmp_path):
    members = {"a.depth.png": "", "a.png": "", "a.url.txt": "an address", "a.txt": "one"}
    members |= {"b.info.json": '{"caption": "a note"}', "b.json": '{"caption": "two"}', "b.png": ""}
    found = [row[:2] for row in read(put_tar(tmp_path / "0.tar", members))]
    assert found == [("0.tar/a.png", "one"), ("0.tar/b.png", "two")]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train/a.mp4": "", "test/b.mp4": ""}, "not named after classes"),
        ({"labels.csv": "fname,label\nb.png,cat\n", "images/a.png": ""}, "no media column"),
    ],
)
def test_folders_of_splits_or_of_media_are_not_classes(files, message, tmp_path):
    put(tmp_path, files)
    with pytest.raises(UsageError, match=message):
        read(tmp_path, caption_template="a {label}")
    assert read(tmp_path, caption_template="a {label}", layout="classes")


def test_a_train_is_a_class_among_others(tmp_path):
    put(tmp_path, {"bus/a.png": "", "train/b.png": ""})
    assert [row[1] for row in read(tmp_path, caption_template="a {label}")] == ["a bus", "a train"]


def test_conversations_about_videos_and_stills_in_one_file(tmp_path):
    turns = '"conversations": [{"from": "gpt", "value": "text"}]'
    source = put(tmp_path, {"m.json": f'[{{"video": "a.mp4", {turns}}}, {{"image": "b.png", {turns}}}]'})
    assert read(source, locate=False) == [("a.mp4", "text", None, None), ("b.png", "text", None, None)]


@pytest.mark.parametrize("kind", [tarfile.LNKTYPE, tarfile.SYMTYPE])
@pytest.mark.parametrize("name", ["0.tar", "0.tar.gz"])
def test_a_sample_of_links_in_a_tar_is_read_or_else_rejected(tmp_path, name, kind):
    with tarfile.open(tmp_path / name, f"w:{name[6:]}") as tar:
        for member in map(tarfile.TarInfo, ["a.mp4", "a.txt", "b.mp4", "b.txt", "c.jpg", "c.mp4", "c.txt"]):
            if member.name in ("b.mp4", "b.txt", "c.mp4"):
                member.type, member.linkname = kind, f"a{member.name[1:]}"
            member.size = 3 * member.isreg()
            tar.addfile(member, io.BytesIO(b"one"))
    rows = list(manifest(tmp_path / name).rows())
    if name == "0.tar":
        found = [(row.caption, row.media.member.read(row.media.location)) for row in rows]
        assert found == [("one", b"one")] * 3
    else:
        assert "b.txt is a link" in rows[1].message
        assert (rows[2].caption, rows[2].media.member.name) == ("one", "c.mp4")


def test_a_tar_whose_samples_files_lie_apart_says_how_to_make_it(tmp_path):
    source = put_tar(tmp_path / "0.tar", {"a.jpg": "1", "b.txt": "two", "a.txt": "one", "b.jpg": "2"})
    rows = list(manifest(source).rows())
    assert [row.reason for row in rows] == ["empty_caption", "missing", "missing", "empty_caption"]
    assert all("tar --sort=name" in row.message for row in rows)
