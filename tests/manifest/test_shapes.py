"""Datasets of many shapes come out right, or are refused with a flag that then works."""

import json
import re
import shlex
import unicodedata
from io import BytesIO
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

from prep import UsageError
from prep.errors import Reason
from tests.manifest.reading import manifest, put, put_tar
from tests.media import write_video
from tests.packing import parquet, tarred, zipped

ID = "abcdefghijk"
WATCH = f"https://www.youtube.com/watch?v={ID}"
FORMS = ["loose", "zip", "tar", "tar.gz"]
PHOTO = {"caption_template": "{label}"}
TWO = [("a.mp4", "one", 1, 3), ("a.mp4", "two", 5, 9)]
WHOLE = [("a.mp4", "one"), ("a.mp4", "two")]


def made(folder, files):
    """A name with a space stands for several empty files. The source is the first file, if it is a table."""
    texts = {}
    for names, content in files.items():
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        texts |= dict.fromkeys(names.split(" "), text)
    first = put(folder, texts)
    return first if first.stem == "m" else folder


def rows(source, **options):
    """A record as its file, its caption and any span; a rejection as its reason."""

    def brief(row):
        if not hasattr(row, "caption"):
            return getattr(row, "reason", None)
        span = () if row.start is None and row.end is None else (row.start, row.end)
        return row.media.location.removeprefix(f"{found.media_root}/"), row.caption, *span

    found = manifest(source, **options)
    return [brief(row) for row in found.rows()]


def clips(header, one, two):
    return {"m.csv": f"video,caption,{header}\na.mp4,one,{one}\na.mp4,two,{two}\n", "a.mp4": ""}


def events(*extra):
    inside = [{"id": 0, "text": "one", "start": 1, "end": 3}, {"id": 1, "text": "two", "start": 5, "end": 9}]
    return inside if extra else [{"id": "a", "events": inside}]


def late(**cells):
    return {"m.json": [{"video": "a.mp4", "text": "one"}] * 100 + [{"video": "a.mp4", "text": "two"} | cells]}


def apart(cells):
    return "".join(f"{n}.mp4,one,{cells.format(n=n)}\n" for n in range(1, 6))


APART = [(f"{n}.mp4", "one") for n in range(1, 6)]
LATE = WHOLE[:1] * 100 + TWO[1:]

# The files, the options and the rows.
RIGHT = {
    "a tuple in a cell": ({"m.csv": "video,captions\na.mp4,\"('one', 'two')\"\n"}, {}, WHOLE),
    "a late list": (
        {"m.csv": "video,text\n" + "a.mp4,one\n" * 100 + "a.mp4,\"['one', 'two']\"\na.mp4,('tis so)\n"},
        {},
        [*WHOLE[:1] * 100, *WHOLE, ("a.mp4", "('tis so)")],
    ),
    "columns as pandas saves them": (
        {"m.json": {"text": {"9": "one", "10": "two"}, "video": {"10": "b.mp4", "9": "a.mp4"}}},
        {},
        [WHOLE[0], ("b.mp4", "two")],
    ),
    "bare columns": (
        {"m.json": {"n": {"0": 1}, "k": {"0": 2}, "video": {"0": "a.mp4"}}},
        {"uncaptioned": True},
        [("a.mp4", "")],
    ),
    "parallel lists": (
        {"m.json": {"image_urls": ["s3://b/1.jpg", "s3://b/2.jpg"], "captions": ["one", "two"]}},
        {},
        [("s3://b/1.jpg", "one"), ("s3://b/2.jpg", "two")],
    ),
    "short seconds beside a rate": (clips("start,end,fps", "1,3,30", "5,9,30"), {}, TWO),
    "rising numbers that are no span": (
        {"m.csv": "video,text,fps,frames,words,chars\n" + apart("{n}5,{n}9,{n},{n}.5")},
        {},
        APART,
    ),
    "captions that start with numbers": (
        {"a.mp4 b.mp4": "", "a.txt": "2 3d shapes", "b.txt": "1984"},
        {},
        [("a.mp4", "2 3d shapes"), ("b.mp4", "1984")],
    ),
    "NumPy's pairs": (clips("segment", "[1. 3.]", "[ 5  9]"), {}, TWO),
    "NumPy's lists": ({"m.csv": "video,captions\na.mp4,['one' 'two']\n"}, {}, WHOLE),
    "other spellings": (clips("start,end", "0 days 00:00:01,0m3s", "PT5S,9s"), {}, TWO),
    "a blank start": (clips("start", "", ""), {}, WHOLE),
    "numbers that are no times": (
        clips("aspect,age,likes,views", "4:3,20-29,1,30", "4:3,30-39,2,50"),
        {},
        WHOLE,
    ),
    "media in a list": (
        {"m.json": [{"text": "one", "takes": [{"file": "a.mp4"}, {"file": "b.mp4"}]}]},
        {"media_column": "takes.file"},
        [WHOLE[0], ("b.mp4", "one")],
    ),
    "masks beside pictures": (
        {"images/gull/a.jpg segmentations/gull/a.png": ""},
        PHOTO,
        [("images/gull/a.jpg", "gull"), "empty_caption"],
    ),
    "start and duration": (clips("start,duration", "1,2", "5,4"), {}, TWO),
    "a blank duration": (clips("start,duration", "1,2", "5,"), {}, [TWO[0], ("a.mp4", "two", 5, None)]),
    "a pair": (clips("segment", '"[1, 3]"', '"[5, 9]"'), {}, TWO),
    "a blank pair": (clips("span", '"(1, 3)"', ""), {}, [TWO[0], WHOLE[1]]),
    "a range": (clips("timestamp", "0:01-0:03", "0:05 - 0:09"), {}, TWO),
    "a date": (
        clips("timestamp,duration,size", '2020-01-02,0:12,"[2, 4]"', '2020-01-03,0:12,"[2, 4]"'),
        {},
        WHOLE,
    ),
    "times that fit": (clips("start,end,fps,duration", "1,3,30,12", "5,9,30,12"), {}, TWO),
    "windows": (
        {"m.json": [{"video": "a.mp4", "text": "one", "windows": [[1, 3], [5, 9]]}]},
        {},
        [TWO[0], ("a.mp4", "one", 5, 9)],
    ),
    "one pair for two captions": (
        {"m.json": [{"video": "a.mp4", "captions": ["one", "two"], "span": [1, 3]}]},
        {},
        [TWO[0], ("a.mp4", "two", 1, 3)],
    ),
    "objects with times": ({"m.json": events(), "a.mp4": ""}, {"caption_column": "events.text"}, TWO),
    "times around the objects": (
        {
            "m.json": [
                {"video": "a.mp4", "start": 0, "end": 20, "steps": [{"segment": [1, 3], "text": "one"}]}
            ]
        },
        {"caption_column": "steps.text"},
        TWO[:1],
    ),
    "objects by id": ({"m.json": {"a": events(1)}, "a.mp4": ""}, {"caption_column": "caption.text"}, TWO),
    "captions by name": ({"m.json": {"a.mp4": ["one", "two"]}}, {}, WHOLE),
    "times of the innermost objects": (
        {"m.json": [{"video": "a.mp4", "acts": [{"start": 0, "end": 20, "events": events(1)}]}]},
        {"caption_column": "acts.events.text"},
        TWO,
    ),
    "a list for each split": (
        {
            "m.json": {
                "train": [{"video": "a.mp4", "text": "one"}],
                "val": [{"video": "a.mp4", "text": "two"}],
            }
        },
        {"split": "val"},
        [None, WHOLE[1]],
    ),
    "a list in a cell": ({"m.csv": "video,captions\na.mp4,\"['one', 'two']\"\n"}, {}, WHOLE),
    "a caption in brackets": ({"m.csv": "video,text\na.mp4,[Music]\n"}, {}, [("a.mp4", "[Music]")]),
    "a name from cells": (
        {"m.csv": "id,start,end,text\na,1,3,one\n", "a_001_3.mp4 a.mp4": ""},
        {"media_column": "{id}_{start:03}_{end}"},
        [("a_001_3.mp4", "one")],
    ),
    "names beat ids": ({"m.csv": "id,foto,text\n1,0.jpg,one\n", "0.jpg 1.jpg": ""}, {}, [("0.jpg", "one")]),
    "bare names beat ids": ({"m.csv": "id,vid,text\n1,a,one\n", "a.mp4": ""}, {}, WHOLE[:1]),
    "a mask does not": ({"m.csv": "id,mask,text\n1,m.png,one\n", "m.png 1.jpg": ""}, {}, [("1.jpg", "one")]),
    "nor a still": ({"m.csv": "id,x,text\na,b.jpg,one\n", "b.jpg a.mp4": ""}, {}, WHOLE[:1]),
    "old paths": (
        {"m.csv": "image,text\n/old/cat/1.jpg,one\n/old/dog/1.jpg,two\n", "cat/1.jpg": ""},
        {},
        [("cat/1.jpg", "one"), ("/old/dog/1.jpg", "two")],
    ),
    "URLs that end alike": (
        {
            "m.csv": "url,text\ns3://a/red-kite.jpg,one\ns3://b/red-kite.jpg,two\ns3://b/old-boat.jpg,three\n",
            "x/red-kite.jpg x/old-boat.jpg": "",
        },
        {},
        [("s3://a/red-kite.jpg", "one"), ("s3://b/red-kite.jpg", "two"), ("x/old-boat.jpg", "three")],
    ),
    "the other form of Unicode": (
        {"m.csv": "video,text\né/é.mp4,one\nü,two\n", "é/e\u0301.mp4 u\u0308.mp4": ""},
        {},
        [("é/e\u0301.mp4", "one"), (unicodedata.normalize("NFD", "ü.mp4"), "two")],
    ),
    "a huge caption": (
        {"m.parquet": parquet([{"video": "a.mp4", "text": text} for text in ("x" * 5_000_000, "two")])},
        {},
        ["too_large", WHOLE[1]],
    ),
    "rare pictures": (
        {"a.ppm b.jpg b.cr2 c.xcf README.md": "", "a.txt b.txt README.txt": "one", "c.caption": "two"},
        {},
        [("a.ppm", "one"), ("b.jpg", "one"), ("c.xcf", "two")],
    ),
    "an empty cue": (
        {
            "a.mp4": "",
            "a.vtt": "WEBVTT\n\n00:00.0 --> 00:01.0\n\nNOTE no\n\n00:01.0 --> 00:03.0\none\n\n"
            "00:04.0 --> 00:04.5\n\nintro\n00:05.0 --> 00:09.0\ntwo\n",
        },
        {},
        ["empty_caption", TWO[0], "empty_caption", TWO[1]],
    ),
    "a .json for each": ({"a.jpg": "", "a.json": {"caption": "one", "width": 3}}, {}, [("a.jpg", "one")]),
    "bare files": (
        {"a.mp4 b.jpg": "", "b.txt": "one"},
        {"uncaptioned": True},
        [("a.mp4", ""), ("b.jpg", "one")],
    ),
    "a bare list": ({"m.txt": "a.mp4\nb, c.mp4\n"}, {"uncaptioned": True}, [("a.mp4", ""), ("b, c.mp4", "")]),
    "a bare table": ({"m.csv": "video,start,end\na.mp4,1,3\n"}, {"uncaptioned": True}, [("a.mp4", "", 1, 3)]),
    "a bare zip": ({"v.zip": zipped({"a.mp4": "1"})}, {"uncaptioned": True}, [("v.zip", "")]),
    "classes above splits": (
        {"bus/test/a.jpg train/test/a.jpg": ""},
        PHOTO,
        [("bus/test/a.jpg", "bus"), ("train/test/a.jpg", "train")],
    ),
    "a split without classes": (
        {"test/a.jpg train/cat/images/a.jpg": ""},
        PHOTO,
        ["empty_caption", ("train/cat/images/a.jpg", "cat")],
    ),
    "classes under letters": (
        {"b/bar/a.jpg c/church/indoor/a.jpg": ""},
        PHOTO,
        [("b/bar/a.jpg", "bar"), ("c/church/indoor/a.jpg", "church indoor")],
    ),
    "numbers before names": (
        {"001.Grey_Gull/a.jpg 002.747/a.jpg": ""},
        PHOTO,
        [("001.Grey_Gull/a.jpg", "grey gull"), ("002.747/a.jpg", "747")],
    ),
    "synsets": (
        {
            "n00000001/a.jpg n00000002/a.jpg n00000003/a.jpg": "",
            "words.txt": "n00000001\tmaillot\nn00000002\tmaillot, tank suit\nn00000003\ttench, Tinca tinca\n",
        },
        PHOTO,
        [
            ("n00000001/a.jpg", "maillot"),
            ("n00000002/a.jpg", "maillot, tank suit"),
            ("n00000003/a.jpg", "tench"),
        ],
    ),
    "numbers from one": (
        {"1/a.jpg 2/a.jpg": "", "cat_to_name.json": {"2": "rose", "1": "iris"}},
        PHOTO,
        [("1/a.jpg", "iris"), ("2/a.jpg", "rose")],
    ),
    "numbered samples": (
        {"test/0.tar": tarred({"a.cls": "1", "a.jpg": "1"}, "w"), "classnames.txt": "kite\nboat\n"},
        PHOTO,
        [("test/0.tar", "boat")],
    ),
    "a caption a line": (
        {"test/0.tar": tarred({"a.txt": "one\ntwo", "a.jpg": "1"}, "w"), "dataset_type.txt": "retrieval\n"},
        {},
        [("test/0.tar", "one"), ("test/0.tar", "two")],
    ),
    "a table of frames": (
        {"m.csv": "video,text\na,one\nb,two\n", "a/1.jpg": ""},
        {"layout": "frames"},
        [("a", "one"), "missing"],
    ),
}

TIMED = {"captions": ["one", "two"], "at": [[1, 3], [5, 9]]}
FRAMES = {"kite/v_1/1.jpg boat/v_2/1.jpg": ""}
PLACES = {"church/indoor/a.jpg market/indoor/a.jpg": ""}
SPAN = {"start_column": "from", "end_column": "to"}

# The files, the options, what the refusal names, the options that it advises, and the rows with those.
REFUSED = {
    "twin names": (
        {"m.csv": "video,text,sf,ef\na.mp4,one,1,3\n"},
        {},
        "'sf', 'ef'",
        {"start_column": "sf", "end_column": "ef"},
        TWO[:1],
    ),
    "any names, and one row a video": (
        {"m.csv": "video,text,von,bis\n" + apart("{n},{n}.5")},
        {},
        "'von', 'bis'",
        {"whole": True},
        APART,
    ),
    "any names, and a single row": (
        {"m.csv": "video,von,by,text,bis\na.mp4,1,Ann,one,3\n"},
        {},
        "'von', 'bis'",
        {"start_column": "von", "end_column": "bis"},
        TWO[:1],
    ),
    "late spans after noughts": (
        {"m.csv": "video,text,von,bis\n" + "a.mp4,one,0,0\n" * 333 + "a.mp4,two,5,9\n"},
        {},
        "'von', 'bis'",
        {"whole": True},
        WHOLE[:1] * 333 + WHOLE[1:],
    ),
    "late rows with times of other names": (
        {
            "m.json": [{"video": "a.mp4", "text": "one", "start": 1, "end": 3}] * 100
            + late(t0=5, t1=9)["m.json"][-1:]
        },
        {},
        "'t0', 't1'",
        {"start_column": "start|t0", "end_column": "end|t1"},
        TWO[:1] * 100 + TWO[1:],
    ),
    "late frames": (
        {
            "m.csv": "video,text,start,end,duration\n"
            + "a.mp4,one,1,3,12\n" * 100
            + "a.mp4,two,50,90,12\n" * 400
        },
        {},
        "'duration'",
        {"whole": True},
        WHOLE[:1] * 100 + WHOLE[1:] * 400,
    ),
    "times in the clip and in the video": (
        clips("clip_start_sec,clip_end_sec,video_start_sec,video_end_sec", "0,2,1,3", "4,8,5,9"),
        {},
        "'clip_start_sec' and 'video_start_sec'",
        {"start_column": "video_start_sec", "end_column": "video_end_sec"},
        TWO,
    ),
    "codes without a header": (
        {"m.csv": "a.jpg,0.5,80\n", "n.pbtxt": 'item {\n  name: "kite"\n  id: 80\n}\n'},
        {"media_column": "1", "caption_template": "{3}"},
        "such as 80",
        {"class_names": "n.pbtxt"},
        [("a.jpg", "kite")],
    ),
    "late codes": (
        {"m.csv": "image,label\n" + "a.jpg,\n" * 100 + "a.jpg,1\n", "n.txt": "kite\nboat\n"},
        PHOTO,
        "such as 1",
        {"class_names": "n.txt"},
        ["empty_caption"] * 100 + [("a.jpg", "boat")],
    ),
    "names whose first files are missing": (
        {"m.csv": "id,foto,text\n" + "7,8.jpg,one\n" * 100 + "1,0.jpg,two\n", "0.jpg 1.jpg": ""},
        {},
        "'id', 'foto'",
        {"media_column": "foto"},
        [("8.jpg", "one")] * 100 + [("0.jpg", "two")],
    ),
    "fractions": (
        clips("start,end,duration", "0.05,0.15,20", "0.25,0.45,20"),
        {},
        "'end'.*1/duration",
        {"time_rate": "1/duration"},
        TWO,
    ),
    "boxes": (
        {"a.jpg b.jpg": "", "a.txt": "0 0.5 0.5 0.2 0.1\n3 0.1 0.2 0.1 0.1\n", "b.txt": ""},
        {},
        r"a\.txt",
        {"uncaptioned": True},
        [("a.jpg", ""), ("b.jpg", "")],
    ),
    "timed lines": (
        {"a.mp4": "", "a.txt": "1,0\t3,0\tone\n[0:05 - 0:09] two\n"},
        {},
        r"a\.txt",
        {"layout": "subtitles"},
        TWO,
    ),
    "cues in a .txt": (
        {"a.mp4": "", "a.txt": "1\n00:00:01,000 --> 00:00:03,000\none\n"},
        {},
        r"a\.txt",
        {"layout": "subtitles"},
        TWO[:1],
    ),
    "lines with starts": (
        {"a.mp4": "", "a.txt": "0:01 one\n0:05 two"},
        {},
        r"a\.txt",
        {"layout": "folder"},
        [("a.mp4", "0:01 one\n0:05 two")],
    ),
    "columns of other names": (
        {"m.json": {"video": ["a.mp4", "a.mp4"], "said": ["one", "two"]}},
        {},
        "'said'",
        {"caption_column": "said"},
        WHOLE,
    ),
    "no end": (clips("start", "1", "5"), {}, "'start'", {"whole": True}, WHOLE),
    "to the end": (
        clips("start", "1", "5"),
        {},
        "'start'",
        {"end_column": ""},
        [(*TWO[0][:3], None), (*TWO[1][:3], None)],
    ),
    "a fixed length": (
        clips("start", "1", "5"),
        {},
        "'start'",
        {"duration_column": 2},
        [TWO[0], ("a.mp4", "two", 5, 7)],
    ),
    "the video's duration": (clips("start,duration", "1,12", "5,12"), {}, "no end", {"whole": True}, WHOLE),
    "other names": (clips("from,to", "1,3", "5,9"), {}, "'from', 'to'", SPAN, TWO),
    "any names": (clips("von,bis", "1,3", "5,9"), {}, "'von', 'bis'", {"whole": True}, WHOLE),
    "no header": (
        {"m.csv": "a.mp4,1,2,one\na.mp4,5,6,two\n"},
        {"media_column": "1", "caption_column": "4"},
        "'2', '3'",
        {"start_column": "2", "duration_column": "3"},
        [TWO[0], ("a.mp4", "two", 5, 11)],
    ),
    "objects beside captions": (
        {"m.json": [{"video": "a.mp4", "captions": ["one", "two"], "segments": events(1)}]},
        {},
        "'segments.start', 'segments.end'",
        {"start_column": "segments.start", "end_column": "segments.end"},
        TWO,
    ),
    "the original's times": (
        {"m.json": [{"file": "a.mp4", "url": WATCH, "timestamp": [60, 80], "text": "one"}]},
        {},
        "cut to its times",
        {"whole": True},
        WHOLE[:1],
    ),
    "a clock": (clips("at", "0:01", "0:05"), {}, "'at'", {"whole": True}, WHOLE),
    "other pairs": (clips("moment", '"[1, 3]"', '"[5, 9]"'), {}, "'moment'", {"span_column": "moment"}, TWO),
    "nested times": (
        {"m.json": [{"video": "a.mp4", "text": "one", "clip": {"start": 1, "end": 3}}]},
        {},
        "'clip.start', 'clip.end'",
        {"start_column": "clip.start", "end_column": "clip.end"},
        TWO[:1],
    ),
    "times in a tar": (
        {"0.tar": tarred({"a.json": json.dumps(TIMED), "a.mp4": "1"}, "w")},
        {},
        "'at'",
        {"whole": True},
        [("0.tar", "one"), ("0.tar", "two")],
    ),
    "a late pair": (late(segment=[5, 9]), {}, "'segment'", {"span_column": "segment"}, LATE),
    "a late length": (late(start=5, duration=4), {}, "no end", {"duration_column": "duration"}, LATE),
    "late cells": (
        {"m.csv": "video,text,from,to\n" + "a.mp4,one,,\n" * 100 + "a.mp4,two,5,9\n"},
        {},
        "'from', 'to'",
        SPAN,
        LATE,
    ),
    "a video after stills": (
        {"m.csv": "file,text,start\n" + "a.jpg,one,0\n" * 100 + "a.mp4,two,5\n"},
        {},
        "no end",
        {"whole": True},
        [("a.jpg", "one")] * 100 + WHOLE[1:],
    ),
    "timecodes": (
        clips("Source In", "00:00:01:12", "00:00:05:00"),
        {},
        "'Source In'",
        {"whole": True},
        WHOLE,
    ),
    "frames beside seconds": (
        clips("start,end,start_time", "30,90,1.0", "150,270,5.0"),
        {},
        "'start_time'",
        {"time_rate": 30},
        TWO,
    ),
    "videos and their clips": (
        {"m.csv": "video_id,clip_id,text\na,b,one\na,c,two\n", "a.mp4 b.mp4 c.mp4": ""},
        {},
        "'video_id', 'clip_id'",
        {"media_column": "clip_id"},
        [("b.mp4", "one"), ("c.mp4", "two")],
    ),
    "a printed dict": (
        {"m.csv": "video,text\na.mp4,{'en': 'one'}\n"},
        {},
        "'text.en'",
        {"caption_column": "text.en"},
        WHOLE[:1],
    ),
    "a folder inside a class": (
        {"cat/a.jpg cat/more/b.jpg": ""},
        PHOTO,
        "cat/more",
        {"label_levels": 1},
        [("cat/a.jpg", "cat"), ("cat/more/b.jpg", "cat")],
    ),
    "one name for two codes": (
        {"1/a.jpg 2/a.jpg": "", "names.txt": "1 crane\n2 crane\n", "n.txt": "1 crane\n2 crane bird\n"},
        PHOTO,
        "1 and 2",
        {"class_names": "n.txt"},
        [("1/a.jpg", "crane"), ("2/a.jpg", "crane bird")],
    ),
    "a list with classes": (
        {"m.txt": "kites/a.avi 1\n", "n.txt": "1 kite\n2 boat\n"},
        PHOTO,
        "such as 1",
        {"class_names": "n.txt"},
        [("kites/a.avi", "kite")],
    ),
    "codes under another name": (
        {"m.csv": "image,class_id\na.jpg,1\n", "n.txt": "kite\nboat\n"},
        {"caption_template": "{class_id}"},
        "such as 1",
        {"class_names": "n.txt"},
        [("a.jpg", "boat")],
    ),
    "a late start": (
        late(start=5),
        {},
        "no end",
        {"whole": True},
        WHOLE[:1] * 100 + WHOLE[1:],
    ),
    "frames": (clips("start,end,fps", "4,12,4", "20,36,4"), {}, "'fps'", {"time_rate": "fps"}, TWO),
    "past the end": (
        clips("start,end,duration", "1000,3000,12", "5000,9000,12"),
        {},
        "'duration'",
        {"time_rate": 1000},
        TWO,
    ),
    "milliseconds": (
        clips("start_ms,end_ms", "1000,3000", "5000,9000"),
        {"start_column": "start_ms", "end_column": "end_ms"},
        "not in seconds",
        {"time_rate": 1000},
        TWO,
    ),
    "cut already": (
        {"m.csv": "video,text,start,end\na_1_3.mp4,one,1,3\n"},
        {},
        "a_1_3",
        {"whole": True},
        [("a_1_3.mp4", "one")],
    ),
    "two columns of files": (
        {"m.csv": "id,left,right,text\n1,a.jpg,b.jpg,one\n", "a.jpg b.jpg": ""},
        {},
        "'left', 'right'",
        {"media_column": "right"},
        [("b.jpg", "one")],
    ),
    "objects": (
        {"m.json": events(), "a.mp4": ""},
        {},
        "'events.text'",
        {"caption_column": "events.text"},
        TWO,
    ),
    "captions by id": (
        {"m.json": {"a": "one"}, "a.mp4": ""},
        {},
        "'a'",
        {"caption_column": "caption"},
        WHOLE[:1],
    ),
    "bare files beside an archive": (
        {" ".join(f"{n:02}.mp4" for n in range(21)): "", "v.zip": zipped({"a.mp4": "1"})},
        {"uncaptioned": True},
        r"v\.zip holds media",
        {"layout": "classes"},
        [(f"{n:02}.mp4", "") for n in range(21)],
    ),
    "no captions": ({"a.mp4": ""}, {}, r"\.txt", {"uncaptioned": True}, [("a.mp4", "")]),
    "one label for two": (
        PLACES,
        PHOTO,
        "market/indoor.*church/indoor",
        {"label_levels": "1-2"},
        [("church/indoor/a.jpg", "church indoor"), ("market/indoor/a.jpg", "market indoor")],
    ),
    "a folder for each clip": (
        FRAMES,
        PHOTO,
        "v_",
        {"layout": "frames"},
        [("boat/v_2", "boat"), ("kite/v_1", "kite")],
    ),
    "a folder for each day": (
        FRAMES,
        PHOTO,
        "v_",
        {"label_levels": 1},
        [("boat/v_2/1.jpg", "boat"), ("kite/v_1/1.jpg", "kite")],
    ),
    "digits": ({"7/a.jpg": ""}, PHOTO, "such as 7", {"class_names": ""}, [("7/a.jpg", "7")]),
    "numbered labels": (
        {"m.csv": "image,label\na.jpg,1\n", "n.txt": "kite\nboat\n"},
        PHOTO,
        "such as 1",
        {"class_names": "n.txt"},
        [("a.jpg", "boat")],
    ),
    "classes in a tar": (
        {"0.tar": tarred({"a.cls": "1", "a.jpg": "1"}, "w"), "n.txt": "kite\nboat\n"},
        PHOTO,
        "such as 1",
        {"class_names": "n.txt"},
        [("0.tar", "boat")],
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_shape_comes_out_right(tmp_path, name):
    files, options, expected = RIGHT[name]
    assert rows(made(tmp_path, files), **options) == expected


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_its_cause_and_a_flag_that_works(tmp_path, monkeypatch, name):
    files, options, cause, advised, expected = REFUSED[name]
    source = made(tmp_path, files)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=cause) as refusal:
        rows(source, **options)
    assert all(f"--{option.replace('_', '-')}" in str(refusal.value) for option in advised)
    assert rows(source, **options | advised) == expected


@pytest.mark.parametrize("name", [name for name, case in RIGHT.items() if "layout" not in case[1]])
def test_the_printed_layout_gives_the_same_rows_without_the_flags(tmp_path, name):
    files, options, expected = RIGHT[name]
    source = made(tmp_path / "data", files)
    layout = put(tmp_path, {"mine.toml": manifest(source, **options).layout_text()})
    others = {key: value for key, value in options.items() if key in ("split", "uncaptioned")}
    assert rows(source, layout=layout, **others) == expected


def test_times_that_lie_outside_their_videos_are_not_taken_for_seconds(tmp_path):
    source = made(tmp_path, clips("start,end", "2,6", "10,40") | {"n.csv": "video,text,end\na.mp4,one,12\n"})
    write_video(tmp_path / "a.mp4", 24, fps=2, size=(64, 48))
    source.write_text(source.read_text() + "a.mp4,three,24,48\n")
    with pytest.raises(UsageError, match=r"40 is past the 12\.0 s.*--time-rate"):
        rows(source)
    assert rows(source, time_rate=2)[0] == TWO[0]
    assert rows(tmp_path / "n.csv") == [("a.mp4", "one", None, 12)]
    source.write_text(source.read_text() + "a.mp4,whole,,\n" * 2)  # a few bad rows cost only themselves
    assert len(rows(source)) == 5


def test_the_lengths_of_videos_tell_seconds_from_frames_and_fractions(tmp_path):
    def table(*cells):
        return put(tmp_path, {"m.csv": clips("start,end,fps", *cells)["m.csv"]})

    write_video(tmp_path / "a.mp4", 24, fps=2, size=(64, 48))
    assert rows(table("1,3,2", "5,9,2")) == TWO
    with pytest.raises(UsageError, match="--time-rate fps"):
        rows(table("2,6,2", "10,18,2"))
    with pytest.raises(UsageError, match="'end' may be in fractions"):
        rows(table("0.1,0.3,2", "0.5,0.9,2"))
    write_video(tmp_path / "a.mp4", 3, fps=2, size=(64, 48))
    assert rows(tmp_path / "m.csv")[0] == ("a.mp4", "one", 0.1, 0.3)


@pytest.mark.parametrize("videos", [{"0": "a"}, {"1": "b", "2": "a"}])
def test_columns_that_differ_in_length_or_keys_are_not_paired(tmp_path, videos):
    source = put(tmp_path, {"m.json": json.dumps({"video": videos, "text": {"0": "one", "1": "two"}})})
    with pytest.raises(UsageError, match="one length, or have the same keys"):
        rows(source)


@pytest.mark.parametrize("orient", ["records", "split", "columns", "index", "table"])
def test_pandas_saves_the_same_rows_in_each_orientation(tmp_path, orient):
    expected = [(f"{n}.mp4", f'a "b", {n}","' + "x" * (n % 90), n + 0.5, n + 2) for n in range(1500)]
    frame = pd.DataFrame(expected, columns=["video", "caption", "start", "end"])
    frame.to_json(tmp_path / "m.json", orient=orient)
    assert rows(tmp_path / "m.json") == expected


def packed(folder, files, form):
    """A source that holds these files, loose or in an archive."""
    if form == "loose":
        return put(folder, files) and folder
    data = zipped(files) if form == "zip" else tarred(files, {"tar": "w", "tar.gz": "w:gz"}[form])
    return put(folder, {f"all.{form}": data})


def panning(folders, step, count=6):
    """Numbered pictures, each `step` pixels further along a scene."""
    scene = Image.fromarray(np.random.default_rng(0).integers(256, size=(4, 40, 3), dtype="uint8"))
    files = {}
    for folder, n in product(folders, range(count)):
        scene.resize((640, 64)).crop((n * step, 0, n * step + 64, 64)).save(file := BytesIO(), "JPEG")
        files[f"{folder}/{n + 8}.jpg"] = file.getvalue()
    return files


def captions(source, **options):
    return [getattr(row, "caption", None) for row in manifest(source, **options).rows()]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("folders", [("boat", "kite"), ("boat/bob", "kite/ann")])
def test_frames_are_told_from_numbered_stills_by_their_pictures(tmp_path, folders, form):
    stills = packed(tmp_path / "stills", panning(folders, 100), form)
    assert len(rows(stills, **PHOTO)) == len(rows(stills, uncaptioned=True)) == 12
    source = packed(tmp_path / "frames", panning(folders, 1), form)
    for options, labels in [(PHOTO, ["boat", "kite"]), ({"uncaptioned": True}, ["", ""])]:
        with pytest.raises(UsageError, match="--layout frames") as refusal:
            rows(source, **options)
        flag, value = re.search(r"or --(\S+) (\S+) for stills", str(refusal.value)).groups()
        assert len(rows(source, **options, **{flag.replace("-", "_"): value})) == 12
        assert captions(source, layout="frames", **options) == labels


def test_a_folder_around_all_clips_is_not_taken_for_their_class_unasked(tmp_path):
    source = packed(tmp_path, panning(["all/boat", "all/kite"], 1, count=2), "zip")
    with pytest.raises(UsageError, match=r"levels 1 for 'all', --label-levels 2 for '(boat|kite)'"):
        rows(source, layout="frames")
    assert captions(source, layout="frames", label_levels=1) == ["all", "all"]
    assert captions(source, layout="frames", label_levels=2) == ["boat", "kite"]


@pytest.mark.parametrize("form", ["tar", "tar.gz"])
def test_a_clip_that_an_archive_breaks_off_in_is_not_built_from_what_is_left(tmp_path, form):
    noise = np.random.default_rng(0).bytes
    source = packed(tmp_path, {f"{clip}/{n}.jpg": noise(2**16) for clip in "ab" for n in range(20)}, form)
    source.write_bytes(source.read_bytes()[: 36 * 2**16])
    assert [row if isinstance(row, str) else row[1] for row in rows(source, layout="frames")] == [
        "a",
        "truncated",
    ]


def test_products_on_white_are_no_frames(tmp_path):
    rng, files = np.random.default_rng(0), {}
    for label, n in product(["shirt", "shoe"], range(8)):
        pixels = np.full((64, 64), 255, "uint8")
        pixels[8:56, 16:48] = rng.integers(20, 120, size=(3, 2)).repeat(16, 0).repeat(16, 1)
        Image.fromarray(pixels).save(file := BytesIO(), "PNG")
        files[f"{label}/{n}.png"] = file.getvalue()
    assert len(rows(packed(tmp_path, files, "loose"), **PHOTO)) == 16


@pytest.mark.parametrize("form", FORMS[1:])
def test_frames_in_archives_are_the_clip_that_they_are_loose(tmp_path, form):
    def clip(source, **options):
        [record] = manifest(source, layout="frames", **options).rows()
        location, member = record.media  # which a later run must be able to read too
        given = manifest(source, layout="frames", **options).given
        return record.caption, given(location) or member.read(location)

    frames = list(panning(["set/kite/v_1"], 1).items())
    expected = clip(packed(tmp_path / "loose", dict(frames), "loose"))
    packed(tmp_path / "in/a", dict(frames[::2]), form)  # a folder may go on in the next archive
    packed(tmp_path / "in/b", dict(frames[1::2]), form)
    assert clip(tmp_path / "in") == clip(put(tmp_path, {"in/m.csv": "video,text\nv_1,kite"})) == expected


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["boxes", "timed lines", "cues in a .txt", "lines with starts"])
def test_texts_that_are_no_captions_are_refused_in_archives_as_in_folders(tmp_path, name, form):
    files, _, cause, advised, expected = REFUSED[name]
    files = {one: text for names, text in files.items() for one in names.split()}
    source = packed(tmp_path, dict(sorted(files.items())), form)
    with pytest.raises(UsageError, match=cause):
        rows(source)
    assert [row[1:] for row in rows(source, **advised)] == [row[1:] for row in expected]


@pytest.mark.parametrize("form", FORMS)
def test_boxes_are_noticed_far_down_and_subtitles_are_read_wherever_they_are(tmp_path, form):
    texts = ["a kite"] * 40 + ["0 0.5 0.5 0.2 0.1"] * 20
    files = {f"{n:02}.{kind}": text for n, text in enumerate(texts) for kind in ("jpg", "txt")}
    with pytest.raises(UsageError, match=r"40\.txt holds numbers"):
        rows(packed(tmp_path / "boxes", files, form))
    cues = {"a.mp4": "", "a.srt": "1\n00:00:01,000 --> 00:00:03,000\none\n"}
    assert [row[1:] for row in rows(packed(tmp_path / "cues", cues, form))] == [TWO[0][1:]]


@pytest.mark.parametrize("keras", [False, True])
def test_imagenet_s_namesakes_get_labels_of_their_own(tmp_path, keras):
    names = {"n02012849": "crane", "n03126707": "crane", "n03710637": "maillot", "n03710721": "maillot"}
    lines = "".join(f"{code} {name}\n" for code, name in names.items())[:-1] + ", tank suit"
    table = {"class_index.json": dict(enumerate(names.items()))} if keras else {"synsets.txt": lines}
    source = made(tmp_path, {" ".join(f"{code}/a.jpg" for code in names): ""} | table)
    assert captions(source, **PHOTO) == ["crane bird", "construction crane", "maillot", "maillot, tank suit"]


def test_numbers_that_do_not_fit_into_their_video_are_no_span(tmp_path):
    write_video(tmp_path / "a.mp4", 24, fps=2, size=(64, 48))
    assert rows(put(tmp_path, {"m.csv": "video,text,p,q\na.mp4,one,20,90\n"})) == WHOLE[:1]
    with pytest.raises(UsageError, match="'p', 'q'"):
        rows(put(tmp_path, {"m.csv": "video,text,p,q\na.mp4,one,2,9\n"}))


def test_a_last_chunk_may_reach_past_its_video(tmp_path):
    row = {"video": "a.mp4", "description": "one", "times": [[5, 5]], "num_segments": 6}
    [record] = manifest(made(tmp_path, {"m.json": [row], "a.mp4": ""})).rows()
    assert (record.end, record.slack) == (30, 5)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("n.csv", "name,id\nboat,1\nkite,0\n"),
        ("n.csv", "id,name\n0.0,kite\n1.0,boat\n"),
        ("n.csv", "name\nkite\nboat\n"),
        ("n.csv", "Classes\nid;name;count\n0;kite;5\n1;boat;6\n"),
        ("n.txt", "/b/boat 1\n/k/kite 0\n"),
        ("n.txt", "{0: 'kite',\n 1: 'boat'}"),
        ("n.json", [{"id": 1, "name": "boat"}, {"id": 0, "name": "kite"}]),
        ("n.json", {"boat": "1", "kite": "0"}),
        ("n.json", {"id2label": {"0": "kite", "1": "boat"}}),
    ],
)
def test_class_names_as_they_are_published(tmp_path, name, text):
    source = made(tmp_path, {"m.csv": "image,label\na.jpg,0\nb.jpg,1\n", name: text})
    assert rows(source, class_names=str(tmp_path / name), **PHOTO) == [("a.jpg", "kite"), ("b.jpg", "boat")]


def test_names_alone_keep_their_numbers_and_do_not_shift_when_labels_count_from_one(tmp_path):
    source = made(
        tmp_path, {"m.csv": "image,label\na.jpg,1\n", "n.txt": "0 degrees\n20 degrees\n40 degrees\n"}
    )
    assert rows(source, class_names=str(tmp_path / "n.txt"), **PHOTO) == [("a.jpg", "20 degrees")]
    source.write_text("image,label\na.jpg,1\nb.jpg,3\n")
    with pytest.raises(UsageError, match="count from 1"):
        rows(source, class_names=str(tmp_path / "n.txt"), **PHOTO)


def test_a_layout_file_counts_in_the_fingerprint_and_is_checked(tmp_path):
    source = put(tmp_path, {"m.txt": "# talks\none @ a 1+2\nbroken\n", "a.mp4": ""})
    text = (
        "line = '(?P<text>.+) @ (?P<id>\\w+) (?P<start>\\d)\\+(?P<n>\\d)'\nduration = 'n'\nvideo = '{id}'\n"
    )
    layout = put(tmp_path, {"talks.toml": text})
    before = manifest(source, layout=layout).fingerprint
    assert rows(source, layout=layout) == [TWO[0], "malformed_row"]
    assert next(manifest(source, layout=layout).rows()).cut_from == "talks:a"
    layout.write_text(text + "time_rate = 2\n")
    assert manifest(source, layout=layout).fingerprint != before
    for line, message in {
        "medium = 'x'": "did you mean 'media'",
        "end = 'x'": "no column 'x'",
        "[": "talks",
    }.items():
        layout.write_text(text + line)
        with pytest.raises(UsageError, match=message):
            manifest(source, layout=layout)


@pytest.mark.parametrize(
    ("cell", "file", "reason"),
    [
        ("a.jpg", "deep/er/a.jpg", Reason.MISSING),
        ("/old/val/a.jpg", "deep/er/a.jpg", Reason.MISSING),
        ("old/a.jpg", "deep/a.jpg", Reason.MISSING),
        ("http://127.0.0.1:1/x/a.jpg?w=1", "deep/er/still/a.jpg", Reason.NEEDS_DOWNLOAD),
        (WATCH, f"deep/{ID}.webm", Reason.NEEDS_DOWNLOAD),
    ],
)
def test_advice_about_media_works_when_it_is_followed(tmp_path, cell, file, reason):
    source = put(tmp_path, {"m.csv": f"file,caption\n{cell},one\n", file: ""})
    advice = manifest(source).advice(reason)
    named = shlex.split(advice.partition("--media-root ")[2].rstrip("."))[0]
    [row] = manifest(source, media_root=named if reason is Reason.MISSING else tmp_path).rows()
    assert row.media.location == str(tmp_path / file)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"label,youtube_id,time_start,time_end\none,{ID},1,3", f"youtube:{ID}"),
        (f'{{"videoID": "{ID}_000001_000003", "enCap": ["one"]}}', f"youtube:{ID}"),
        (f'{{"v_{ID}": {{"timestamps": [[1, 3]], "sentences": ["one"]}}}}', f"youtube:{ID}"),
        (f"{ID}_1_3 one", f"youtube:{ID}"),
        (f"video,url,caption\na.mp4,https://youtu.be/{ID},one", f"youtube:{ID}"),
        (f"video,YouTube ID,caption\na.mp4,{ID},one", f"youtube:{ID}"),
        ('{"vid_name": "s01e01_seg02_clip_03", "ts": [1, 3], "desc": "one"}', "tvr:s01e01"),
        ('{"talk": {"timestamps": [[1, 3]], "sentences": ["one"]}}', None),
        ("video,url,caption\nVID_240101_120000.mp4,s3://b/a.mp4,one", None),
    ],
)
def test_one_video_has_one_id_in_every_layout(tmp_path, text, expected):
    assert [row.cut_from for row in manifest(put(tmp_path, {"m": text})).rows(locate=False)] == [expected]


def test_clips_in_a_tar_are_cut_from_their_url_and_stills_are_not(tmp_path):
    note = json.dumps({"url": WATCH, "caption": "one"})
    tar = put_tar(tmp_path / "0.tar", {"0.json": note, "0.mp4": "", "1.json": note, "1.jpg": ""})
    assert [row.cut_from for row in manifest(tar).rows()] == [f"youtube:{ID}", None]


def test_a_class_number_in_parquet_has_its_name_beside_it(tmp_path):
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["kite", "rowing_boat"]}}}}
    table = pa.table({"image": ["a.jpg"], "label": [1]}, metadata={"huggingface": json.dumps(features)})
    [row] = manifest(put(tmp_path, {"m.parquet": parquet(table)}), **PHOTO).rows()
    assert (row.caption, json.loads(row.extra)) == ("rowing boat", {"label": 1, "label_name": "rowing boat"})


@pytest.mark.parametrize("form", FORMS)
def test_a_caption_beside_a_folder_of_frames_is_its_own(tmp_path, form):
    texts = {"clip1.txt": "a boat", "clip2.txt": "a kite"}
    source = packed(tmp_path, panning(["clip1", "clip2", "clip3"], 1, count=2) | texts, form)
    found = [row if isinstance(row, str) else row[1] for row in rows(source, layout="frames")]
    assert found == ["a boat", "a kite", "empty_caption"]


def test_one_file_of_boxes_or_times_among_captions_is_not_taken_for_one(tmp_path):
    texts = ["a kite"] * 4 + ["1 2 3 4", "0 .5 .5 .2 .1\n1 .5 .5 .2 .1", "0:01 --> 0:03 hello"]
    files = {f"{n}.{kind}": text for n, text in enumerate(texts) for kind in ("mp4", "txt")}
    found = [row if isinstance(row, str) else row[1] for row in rows(packed(tmp_path, files, "loose"))]
    assert found == [*texts[:5], "malformed_row", "malformed_row"]


def test_food_101_s_lists_of_each_class_s_files(tmp_path):
    table = {"apple_pie": ["apple_pie/11", "apple_pie/12"], "pho": ["pho/13"]}
    source = made(tmp_path, {"m.json": table, "apple_pie/11.jpg apple_pie/12.jpg pho/13.jpg": ""})
    with pytest.raises(UsageError, match="--caption-template"):
        rows(source)
    assert [file for file, _ in rows(source, **PHOTO)] == [
        f"{one}.jpg" for own in table.values() for one in own
    ]
    assert rows(source, **PHOTO)[-1] == ("pho/13.jpg", "pho")
