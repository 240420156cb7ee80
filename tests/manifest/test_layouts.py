import ast
import csv
import json
import os

import pytest

from prep.cli import tokenizer
from tests.manifest.reading import manifest, put, read

PANDA = """videoID,url,timestamp,caption
-a.b,https://www.youtube.com/watch?v=x,"[['0:00:01.000', '0:01:20.880'], ['1:00:00.5', '1:00:02']]",\
"['one', ""it's two""]"
"""
INTERNVID = {
    "YoutubeID": "007",
    "Start_timestamp": "00:00:01.5",
    "End_timestamp": "00:00:03.0",
    "Caption": "one",
}
STEP = {"segment": [1, 2], "id": 0, "sentence": "one"}
MSRVTT = {
    "videos": [{"video_id": "video7", "start time": 401.5, "end time": 419.6, "split": "test", "id": 7}],
    "sentences": [{"video_id": "video7", "caption": text, "sen_id": 1} for text in ("one", "two")],
}
COCO = {
    "images": [{"id": 9, "file_name": "9.jpg"}],
    "annotations": [{"image_id": 9, "id": 1, "caption": "one"}],
}
TEXTCAPS = {"caption_str": "one", "reference_strs": ["one", "two"]}
CLIP = {"video_start_sec": 100, "video_end_sec": 580, "clip_start_sec": 0, "clip_end_sec": 480}
QUERY = {"video_start_sec": 101, "video_end_sec": 103, "clip_start_sec": 1, "clip_end_sec": 3, "query": "one"}
QUERIES = {"language_queries": [QUERY]}
WHOLE = [("one", None, None)]

# The file's name and content, the media that it means, and the caption and span of each row.
LAYOUTS = {
    "webvid": (
        "a.csv",
        "videoid,name,page_dir,contentUrl\n007,one,p,http://127.0.0.1:1/a\n",
        "p/007.mp4",
        WHOLE,
    ),
    "datajuicer": (
        "a.jsonl",
        {"videos": ["a.mp4"], "text": "<__dj__video> one <|__dj__eoc|>"},
        "a.mp4",
        WHOLE,
    ),
    "table": ("Flickr8k.token.txt", "a.jpg#0\tone\na.jpg#1\tone\n", "a.jpg", WHOLE * 2),
    "openvid": ("a.csv", "video,caption,aesthetic score,motion score\na.mp4,one,1,2\n", "a.mp4", WHOLE),
    "coco": ("a.json", COCO, "9.jpg", WHOLE),
    "panda70m": ("a.csv", PANDA, "-a.b.webm", [("one", 1, 80.88), ("it's two", 3600.5, 3602)]),
    "internvid": ("a.jsonl", INTERNVID, "deep/er/007.MKV", [("one", 1.5, 3)]),
    "activitynet": (
        "a.json",
        {"v_a": {"timestamps": [[1, 2]], "sentences": ["one"]}},
        "a.mp4",
        [("one", 1, 2)],
    ),
    "youcook2": (
        "a.json",
        {"database": {"a": {"recipe_type": "1", "annotations": [STEP]}}},
        "1/a.mkv",
        [("one", 1, 2)],
    ),
    "howto100m": ("a.json", {"a": {"start": [1], "end": [2], "text": ["one"]}}, "a.webm", [("one", 1, 2)]),
    "vatex": ("a.json", [{"videoID": "a_000005_000015", "enCap": ["one"]}], "a.mp4", [("one", 5, 15)]),
    "koala36m": (
        "a.csv",
        """videoID,url,timestamp,caption,clarity_score\na_b_7,,"['0:00:01.000', '0:00:02.500']",one,1\n""",
        "a_b.mp4",
        [("one", 1, 2.5)],
    ),
    "tacos": (
        "a.json",
        {"a.avi": {"timestamps": [[147, 294]], "sentences": ["one"], "fps": 29.4, "num_frames": 900}},
        "a-cam-002.avi",
        [("one", 5, 10)],
    ),
    "didemo": (
        "a.json",
        [{"video": "a.mov", "description": "one", "times": [[0, 0], [3, 3], [3, 3]], "num_segments": 6}],
        "a.mov.mp4",
        [("one", 15, 20)],
    ),
    "audiocaps": (
        "a.csv",
        "audiocap_id,youtube_id,start_time,caption\n1,a,30,one\n",
        "a.mp4",
        [("one", 30, 40)],
    ),
    "vggsound": ("a.csv", "a,30,one,train\n", "a_000030.mp4", WHOLE),
    "msvd": (
        "a.csv",
        "VideoID,Start,End,WorkerID,Language,Description\na,5,9,1,English,one\n",
        "a_5_9.avi",
        WHOLE,
    ),
    "msvd-lines": ("a.txt", "# A note\n\nabcdefghijk_5_9 one\n", "abcdefghijk.mp4", [("one", 5, 9)]),
    "charades-sta": ("a.txt", "AB 0.0 6.9##one\n", "AB.mp4", [("one", 0, 6.9)]),
    "how2sign": (
        "a.csv",
        "VIDEO_ID\tVIDEO_NAME\tSTART_REALIGNED\tEND_REALIGNED\tSENTENCE\na\ta-5-rgb_front\t1\t2\tone\n",
        "a-5-rgb_front.mp4",
        [("one", 1, 2)],
    ),
    "epic-kitchens": (
        "a.csv",
        "participant_id,video_id,start_timestamp,stop_timestamp,start_frame,narration\nP,a,0:01,0:02,60,one\n",
        "P/a.MP4",
        [("one", 1, 2)],
    ),
    "tvr": ("a.jsonl", {"vid_name": "a", "ts": [1.5, 2], "desc": "one"}, "a.mp4", [("one", 1.5, 2)]),
    "qvhighlights": (
        "a.jsonl",
        {"qid": 1, "query": "one", "vid": "a_60.0_210.0", "relevant_windows": [[0, 16], [20, 24]]},
        "a_60.0_210.0.mp4",
        [("one", 0, 16), ("one", 20, 24)],
    ),
    "sharegpt4video": (
        "a.jsonl",
        {
            "video_id": "a",
            "video_path": "panda/a.mp4",
            "timestamp": ["0:01:00", "0:01:09"],
            "keyframe": [0, 2],
        }
        | {"captions": [{"idx": "1", "content": "a frame"}, {"idx": "-1", "content": "one"}]},
        "zip_folder/panda/a.mp4",
        WHOLE,
    ),
    "visual-genome": ("a.json", [{"id": 1, "regions": [{"id": 2, "phrase": "one"}]}], "VG_100K/1.jpg", WHOLE),
    "karpathy": (
        "a.json",
        {
            "images": [{"filename": "9.jpg", "imgid": 0, "sentences": [{"raw": "one", "imgid": 0}]}],
            "dataset": "x",
        },
        "flickr30k-images/9.jpg",
        WHOLE,
    ),
    "narratives": (
        "a.jsonl",
        {"dataset_id": "x", "image_id": "137", "annotator_id": 1, "caption": "one"},
        "000000000137.jpg",
        WHOLE,
    ),
    "llava": (
        "a.json",
        [
            {
                "images": ["a.jpg"],
                "messages": [{"role": "user", "content": "?"}, {"role": "assistant", "content": "one"}],
            }
        ],
        "a.jpg",
        WHOLE,
    ),
    "textcaps": (
        "a.json",
        {"dataset_name": "textcaps", "data": [{"image_id": "0e", "image_path": "train/0e.jpg"} | TEXTCAPS]},
        "train_images/0e.jpg",
        WHOLE,
    ),
    "wit": (
        "a.tsv",
        "image_url\tpage_title\tcaption_reference_description\nhttp://127.0.0.1:1/Kite.jpg\tKites\tone\n",
        "Kite.jpg",
        WHOLE,
    ),
    "something-something": (
        "a.json",
        [{"id": "78", "label": "one", "template": "[something]", "placeholders": ["one"]}],
        "v2/78.webm",
        WHOLE,
    ),
    "lsmdc": (
        "a.csv",
        "0001_Film_00.00.51.926-00.00.54.129" + "\t00.00.51.926\t00.00.54.129" * 2 + "\tone\n",
        "0001_Film/0001_Film_00.00.51.926-00.00.54.129.avi",
        WHOLE,
    ),
    "ego4d-nlq": (
        "a.json",
        {"version": "1", "videos": [{"video_uid": "a", "clips": [{"annotations": [QUERIES]} | CLIP]}]},
        "a.mp4",
        [("one", 101, 103)],
    ),
    "activitynet-actions": (
        "a.json",
        {"database": {"a": {"subset": "x", "url": "", "annotations": [{"segment": [1, 2], "label": "one"}]}}},
        "v_a.mp4",
        [("one", 1, 2)],
    ),
    "msrvtt": ("a.json", MSRVTT, "video7.mp4", [("one", None, None), ("two", None, None)]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_recognised_and_its_ids_find_their_files(tmp_path, layout):
    name, content, media, expected = LAYOUTS[layout]
    path = put(
        tmp_path, {name: content if isinstance(content, str) else json.dumps(content), f"root/{media}": ""}
    )
    printed = put(tmp_path, {f"{layout}.toml": manifest(path).layout_text()})
    for forced in (None, layout, printed):
        found = manifest(path, media_root=str(tmp_path / "root"), layout=forced)
        assert found.layout == layout
        assert [(row.caption, row.start, row.end) for row in found.rows()] == expected
        assert {row.media.location for row in found.rows()} == {str(tmp_path / "root" / media)}


def test_msvd_leaves_out_its_other_languages(tmp_path):
    text = "VideoID,Start,End,WorkerID,Language,Description\na,5,9,1,German,eins\na,5,9,1,English,one\n"
    assert read(put(tmp_path, {"a.csv": text}), locate=False) == [None, ("a", "one", 5, 9)]


def test_ids_cost_one_listing_and_a_url_stands_in_for_an_absent_file(tmp_path, monkeypatch):
    lines = (f"{n},text,http://127.0.0.1:1/{n}.mp4\n" for n in range(100))
    path = put(
        tmp_path,
        {"a.csv": "videoid,name,contentUrl\n" + "".join(lines)} | {f"{n}.avi": "" for n in range(99)},
    )
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))
    paths = [row.media.location for row in manifest(path).rows()]
    assert paths == [f"{tmp_path}/{n}.avi" for n in range(99)] + ["http://127.0.0.1:1/99.mp4"]
    assert len(listed) == 2  # the second looks for archives, when the first file is absent


def test_lists_of_unequal_length_or_with_code_are_rejected(tmp_path):
    for old, new in [("'one', ", ""), ("'one'", "print(1)"), ("'one'", "'one' 'more'"), ("'one'", "{1}")]:
        assert set(read(put(tmp_path, {"a.csv": PANDA.replace(old, new)}), locate=False)) == {"malformed_row"}


def test_lists_in_cells_may_hold_tuples_and_blanks_up_to_a_size(tmp_path):
    def row(scores):
        text = "videoID,url,timestamp,caption,score\n"
        text += f"""a,,"[(1, 2), (3, 4)]","['nan', 'a\\tb\\d']","{scores}"\n"""
        return list(manifest(put(tmp_path, {"a.csv": text})).rows(locate=False))

    assert [(r.caption, r.end, r.extra) for r in row("[nan, (null, 1.50, -2, True)]")] == [
        ("nan", 2, '{"url": "", "score": null}'),
        ("a\tb\\d", 4, '{"url": "", "score": [null, 1.5, -2, true]}'),
    ]
    assert [r.reason for r in row("[" + "1," * 100_000 + "]")] == ["too_large"]
    assert [r.reason for r in row("[" * 5000 + "]" * 5000)] == ["malformed_row"]


def test_each_medium_of_a_data_juicer_row_gets_the_text_of_its_chunk(tmp_path):
    end = "<|__dj__eoc|>"
    rows = [
        {"videos": ["a.mp4", "b.mp4"], "text": f"<__dj__video> one {end} two\n<__dj__video>{end}"},
        {"videos": [], "images": ["c.jpg"], "text": f"<__dj__image>\nthree <__dj__audio> {end}"},
        {"videos": ["d.mp4"], "text": "four"},
        {"videos": ["a.mp4", "b.mp4"], "text": "which?"},
        {"videos": ["a.mp4", "b.mp4"], "text": "<__dj__video> which?"},
        {"videos": [], "text": "none"},
    ]
    found = read(put(tmp_path, {"m.jsonl": "\n".join(map(json.dumps, rows))}))
    assert [row[:2] for row in found[:4]] == [
        ("a.mp4", "one"),
        ("b.mp4", "two"),
        ("c.jpg", "three"),
        ("d.mp4", "four"),
    ]
    assert found[4:] == ["malformed_row"] * 3


def test_a_tokenizer_is_not_trained_on_the_file_names_of_flickr8k(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr("prep.text.training.train_tokenizer", lambda lines, *_, **__: seen.extend(lines) or 5)
    tokenizer.train(str(put(tmp_path, {"a.txt": "a.jpg#0\tone\ntake #2\ttwo\n"})), tmp_path / "new")
    assert seen == ["one\n", "take #2\ttwo\n"]


def seconds(clock):
    return round(sum(float(part) * 60**power for power, part in enumerate(clock.split(":")[::-1])), 3)


def panda_rows(rows):
    for row in rows:
        for span, text in zip(
            ast.literal_eval(row["timestamp"]), ast.literal_eval(row["caption"]), strict=True
        ):
            yield row["videoID"], text, *map(seconds, span)


def activitynet_rows(data):
    for key, video in data.items():
        yield from (
            (key, text, *span) for text, span in zip(video["sentences"], video["timestamps"], strict=True)
        )


def youcook_rows(data):
    return (
        (key, step["sentence"], *step["segment"])
        for key, v in data["database"].items()
        for step in v["annotations"]
    )


def coco_rows(data):
    names = {image["id"]: image["file_name"] for image in data["images"]}
    return ((names[row["image_id"]], row["caption"]) for row in data["annotations"])


PUBLISHED = {
    "webvid.csv": lambda rows: ((row["videoid"], row["name"]) for row in rows),
    "cc3m_validation_200.tsv": lambda lines: (line.split("\t")[::-1] for line in lines),
    "panda70m_validation_200.csv": panda_rows,
    "activitynet_captions_val1_200.json": activitynet_rows,
    "youcook2_trainval_200.json": youcook_rows,
    "vatex_5.json": lambda videos: ((video["videoID"], text) for video in videos for text in video["enCap"]),
    "msrvtt_1ka_test.csv": lambda rows: ((row["video_id"], row["sentence"]) for row in rows),
    "msrvtt_test_videodatainfo_200.json": lambda data: (
        (row["video_id"], row["caption"]) for row in data["sentences"]
    ),
    "coco_captions_val2017_mini.json": coco_rows,
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_files_give_what_the_standard_library_reads_in_them(corpus, name):
    path = corpus / "annotations" / name
    with path.open(newline="") as file:
        parse = {".csv": csv.DictReader, ".json": json.load, ".tsv": lambda file: file.read().splitlines()}
        expected = [(*row, None, None)[:4] for row in PUBLISHED[name](parse[path.suffix](file))]
    assert name.startswith(manifest(path).layout)
    assert read(path, locate=False) == [(name, text.strip(), *span) for name, text, *span in expected]
