import json

import pytest

from prep import UsageError
from tests.manifest.reading import manifest, put, put_tar
from tests.packing import tarred, zipped

ROWS = [
    {"video": "a.mp4", "short": "one", "long": ["two", "three"], "label": "{label}", "meta": {"by": "x"}},
    {"video": "b.mp4", "short": " ", "long": "four", "label": 7, "meta": '{"by": "y"}'},
    {"video": "c.mp4", "short": None, "long": [], "label": "", "meta": {}},
]
EMPTY = "empty_caption"


@pytest.fixture(params=["table", "tar"])
def source(request, tmp_path):
    if request.param == "table":
        return put(tmp_path, {"m.json": json.dumps(ROWS)})
    samples = ({row["video"]: "video", row["video"][0] + ".json": json.dumps(row)} for row in ROWS)
    return put_tar(tmp_path / "m.tar", {name: data for sample in samples for name, data in sample.items()})


def captions(source, **options):
    return [getattr(row, "caption", None) or row.reason for row in manifest(source, **options).rows()]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"caption_column": "short"}, ["one", EMPTY, EMPTY]),
        ({"caption_column": ["Short", "long"]}, ["one", "two", "three", "four", EMPTY]),
        ({"caption_column": "meta.by"}, ["x", "y", EMPTY]),
        ({"caption_template": "{{a}} {label} by {meta.by}"}, ["{a} {label} by x", "{a} 7 by y", EMPTY]),
        (
            {"caption_column": "short", "caption_template": "of {long}"},
            ["one", "of two, three", "of four", EMPTY],
        ),
    ],
)
def test_columns_and_templates(source, options, expected):
    assert captions(source, **options) == expected


@pytest.mark.parametrize("field", ["labels", "label.__class__", "label[0]", "label!r", "label:>9"])
def test_a_template_names_columns_and_nothing_else(source, field):
    with pytest.raises(
        UsageError, match=r"no column .*--caption-template.*'short', 'long', 'label', 'meta\.by'"
    ):
        captions(source, caption_template=f"a {{{field}}}")


def test_wrong_columns_and_braces_are_explained(source):
    with pytest.raises(UsageError, match=r"no column 'wide'.*'short', 'long'"):
        captions(source, caption_column=["short", "wide"])
    with pytest.raises(UsageError, match="stray brace"):
        captions(source, caption_template="a {label")


def test_one_column_is_stored_as_the_release_stored_it(source):
    assert manifest(source, caption_column=("short",)).options.caption_column == "short"


def test_class_folders_with_splits(tmp_path):
    names = ["train/YoYo/a.avi", "train/YoYo/a.jpg", "val/playing_TV games/b.mp4", "stray.mp4"]
    put(tmp_path, dict.fromkeys(names, ""))
    template = {"caption_template": "of {label}"}
    assert captions(tmp_path, **template) == [EMPTY, "of yo yo", "of playing tv games"]
    chosen = [
        row for row in manifest(tmp_path, split="validation", **template).rows() if hasattr(row, "extra")
    ]
    assert [json.loads(row.extra) for row in chosen] == [
        {"label": "playing tv games", "folder": "playing_TV games"}
    ]
    with pytest.raises(UsageError, match="--caption-template"):
        manifest(tmp_path)


def test_an_archive_s_name_gives_the_split_of_its_classes(tmp_path):
    archives = {"train_1.zip": "cat/a.jpg", "val/0.zip": "dog/a.jpg", "train_test.zip": "test/owl/a.jpg"}
    archives |= {"train_val.zip": "eel/a.jpg"}
    put(tmp_path, {name: zipped({member: name}) for name, member in archives.items()})
    for split, label in {"train": "cat", "validation": "dog", "test": "owl"}.items():
        rows = manifest(tmp_path, split=split, caption_template="{label}").rows()
        assert [row.caption for row in rows if hasattr(row, "caption")] == [label]


def test_an_archive_is_a_class_only_when_that_is_asked_for(tmp_path):
    put(tmp_path, {"FlyingKite.zip": zipped({"a.jpg": "1"}), "yo_yo.tar": tarred({"b.jpg": "2"}, "w")})
    assert captions(tmp_path, layout="classes") == ["flying kite", "yo yo"]
    with pytest.raises(UsageError, match="If each archive is a class, pass --layout classes"):
        manifest(tmp_path, caption_template="{label}")
