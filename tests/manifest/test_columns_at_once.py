"""A batch that is read whole columns at a time gives what its cells give one by one."""

import json

import pytest

from prep.manifest import manifest as checks
from prep.manifest.formats import delimited
from prep.manifest.locating import MediaRoot
from tests.manifest.reading import manifest, put, read

PLAIN = {"video": "v/a.mp4", "caption": " a dog ", "start": 1, "end": 2.5, "note": "é"}
ODD = {
    "video": [
        "./b.mp4",
        "v//b.mp4",
        "v\\b.mp4",
        "/x/../b.mp4",
        "/b.MP4",
        "b",
        "é.mp4",
        "b.jpg#1",
        "\0.mp4",
        "",
    ],
    "caption": ["", None, 7, "\0", "\udc80", "я" * 40_000],
    "start": [None, True, -0.0, -1, 3, "1_0", "0:01", 10**400],
    "end": ["", 1e9, [2]],
    "note": ["}, {", [{"a": 1e-7}, {}], json.loads("[" * 33 + "]" * 33), "\ud800"],
}


@pytest.mark.parametrize("column", ODD)
def test_one_odd_cell_among_plain_ones(tmp_path, monkeypatch, column):
    for cell in ODD[column]:
        path = put(tmp_path, {"m.jsonl": "\n".join(map(json.dumps, [PLAIN, PLAIN, PLAIN | {column: cell}]))})
        table = manifest(path, layout="table", start_column="start", end_column="end")
        at_once = ascii(list(table.rows()))
        with monkeypatch.context() as patch:
            for name in ("_plain_spans", "_plain_captions", "_plain_extras"):
                patch.setattr(checks, name, lambda *_: None)
            patch.setattr(MediaRoot, "as_given", lambda *_: None)
            assert at_once == ascii(list(table.rows()))


@pytest.mark.parametrize("name", ["v/a.mp4", "https://127.0.0.1:1/a?size=1"])
def test_a_usual_table_is_never_gone_through_cell_by_cell(tmp_path, monkeypatch, name):
    text = "video,caption,start,end,note\n" + f'{name},"a dog, running ",0,2.5,é\n' * 3
    table = manifest(put(tmp_path, {"m.csv": text}))
    for step in ("_caption", "_extra", "Manifest._locate", "Manifest._require_text"):
        monkeypatch.setattr(f"prep.manifest.manifest.{step}", None)
    monkeypatch.setattr(delimited, "_row", None)
    rows = list(table.rows())
    location = name if "://" in name else f"{tmp_path}/{name}"
    assert {row[1:7] for row in rows} == {(name, (location, None), "a dog, running", 0, 2.5, '{"note": "é"}')}


def test_a_list_of_ids_is_a_list_of_media(tmp_path):
    path = put(tmp_path, {"train.txt": "pie/1\nsoup/2\n", "images/pie/1.jpg": "", "images/soup/2.jpg": ""})
    assert [row[0] for row in read(path, uncaptioned=True)] == ["pie/1", "soup/2"]


@pytest.mark.parametrize(
    ("name", "is_local"), [("0.jpg", False), ("1234567890.jpg", False), ("tumblr_a1.jpg", True)]
)
def test_only_a_telling_name_makes_a_local_file_that_of_a_url(tmp_path, name, is_local):
    path = put(tmp_path, {"m.csv": f"url,caption\nhttp://127.0.0.1:1/{name},a", f"web/{name}": ""})
    assert [row.media.is_remote for row in manifest(path).rows()] == [not is_local]
    assert [row.media.is_remote for row in manifest(path, media_root=tmp_path).rows()] == [False]
