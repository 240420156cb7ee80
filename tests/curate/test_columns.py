import datetime
import errno
import json
import shutil
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prep import UsageError, build_dataset
from prep.columns.table import SampleTable
from prep.curate.select import select_dataset
from prep.dataset.annotations import Annotation
from prep.dataset.lock import locked
from prep.dataset.reader import Selection
from prep.media import store
from prep.progress import Progress
from tests.built import snapshot
from tests.commands import prep_here as prep
from tests.curate.planted import TINY, annotate, kept, score
from tests.packing import parquet, tarred


def columns(out, *names):
    with closing(SampleTable(Selection(out))) as table:
        return table.arrow(names or None).to_pydict()


def where(out, expression):
    with closing(SampleTable(Selection(out))) as table:
        return table.numbers_where(expression).tolist()


def test_a_csv_s_cells_get_the_type_that_fits_the_whole_column(data):
    found = columns(data)
    assert found["aesthetic score"] == [4.0, 10.0, 5.0, 5.5, None, 6.0, 7.0, 1.0]
    assert found["id"] == ["12", "13", "14", "15", "007", "17", "18", "19"]
    assert json.dumps(found["views"]) == "[10, 9, null, 100, null, -3, 2, 2]"
    assert json.dumps(found["safe"][:5]) == "[true, false, true, true, null]"
    assert found["taken"][0] == datetime.date(2020, 1, 2)
    assert found["label"][0] == "cat", "a sample with several rows has its first row's cells"
    assert kept(data, where='"aesthetic score" > 5') == [1, 3, 5, 6]
    assert where(data, "id = '007' OR views > (SELECT avg(s.views) FROM samples s)") == [3, 4]


def test_numbers_that_one_cell_made_text_are_not_ranked_as_words(data):
    annotate(data, "stars", {"kind": "table"}, ["9", "10", "#DIV/0!", "100", "2", None, "3", "4"])
    with pytest.raises(UsageError, match="is text, as it holds '#DIV/0!'") as error:
        kept(data, top=0.25, by="stars")
    assert kept(data, top=0.25, by=str(error.value).rpartition("; ")[2].partition(" reads")[0]) == [1, 3]
    assert kept(data, top=0.25, by="key") == [6, 7]
    assert kept(data, top=0.25, by="caption") == [0, 2]


def test_a_name_that_prep_has_stays_prep_s_and_the_user_is_told(data):
    assert where(data, "manifest_width < 3") == [0, 1]
    printed = prep("select", data, "--dry-run", "--where", "width < 100")
    assert "Would keep 1 of 8" in printed and "manifest_Width" in printed


def test_a_typed_manifest_keeps_its_types(pictures, tmp_path):
    cells = {
        "code": ["1", "2"],
        "n": [1, None],
        "tags": [["a,b", "c"], []],
        "boxes": [[1, 2], [0.5]],
        "at": [datetime.datetime(2020, 1, 2, 3, 4, 5), None],
        "zoned": [datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC), None],
        "psnr": [31.5, float("inf")],
        'a "key"; --': ["x", "y"],
    }
    table = {"image": ["0.png", "1.png"], "caption": ["a", "b"], "meta": [{"size": 3}, {"size": 4}]}
    pq.write_table(pa.table(table | cells), tmp_path / "m.parquet")
    build_dataset(tmp_path / "m.parquet", tmp_path / "out", media_root=pictures, **TINY | {"shard_size": 1})
    assert columns(tmp_path / "out", *cells) == cells
    assert where(tmp_path / "out", "meta.size::INT = 3 AND 'c' IN tags") == [0]


@pytest.mark.parametrize("form", ["folder", "tar", "rows"])
def test_text_stays_text_from_any_source_that_has_types(pictures, tmp_path, form):
    cells = {"country": ["NA", "NA"], "code": ["1", "2"]}
    data, files = (pictures / "0.png").read_bytes(), {}
    rows = [{"caption": "a", "country": "NA", "code": code} for code in cells["code"]]
    for number, row in enumerate(rows):
        files |= {f"{number}.png": data, f"{number}.json": json.dumps(row)}
    rows = [row | {"image": data + row["code"].encode()} for row in rows]
    (folder := tmp_path / "in").mkdir()
    name, content = ("0.tar", tarred(files, "w")) if form == "tar" else ("0.parquet", parquet(rows))
    (folder / name).write_bytes(content)
    build_dataset(rows if form == "rows" else folder, tmp_path / "out", **TINY)
    assert columns(tmp_path / "out", *cells) == cells


def test_the_columns_are_read_once_and_no_other_file_changes(data):
    before = snapshot(data)
    assert where(data, "brightness > 0") == list(range(8)) and snapshot(data) == before
    first = columns(data)
    assert {name.rpartition("/")[0] for name, _ in snapshot(data).items() ^ before.items()} == {
        "annotations/_manifest"
    }
    shutil.rmtree(data / "shards")
    assert columns(data) == first


@pytest.mark.parametrize("obstacle", ["read-only", "locked", "damaged"])
def test_the_columns_work_where_they_cannot_be_kept(data, obstacle, monkeypatch):
    def refusing(draft, home, name, make=store.Draft.__init__):
        if home.root == str(data):
            raise OSError(errno.EROFS, "Read-only file system")
        make(draft, home, name)

    if obstacle == "read-only":  # Permissions would not stop the root user.
        monkeypatch.setattr(store.Draft, "__init__", refusing)
    if obstacle == "damaged":
        columns(data)
        (data / "annotations/_manifest/000001.parquet").write_text("not ours")
    with locked(store.Store(data if obstacle == "locked" else data.parent), "embed", Progress(False)):
        before = snapshot(data)
        assert where(data, "label = 'dog'") == [1, 4, 7]
        assert snapshot(data) == before


def test_a_selection_keeps_a_column_s_type(data, tmp_path):
    select_dataset(data, tmp_path / "new", where="id <> '007'")
    assert columns(tmp_path / "new", "id")["id"][:2] == ["12", "13"]


def test_annotations_join_in_and_nan_passes_no_threshold(data):
    score(data, [0.1, 0.9, float("nan"), 0.8, 0.2, 0.7, 0.3, 0.6])
    annotate(data, "text_found", {"kind": "function"}, [None, None, None, "a", "b", None, "c", None])
    assert where(data, "score > 0.5 AND text_found IS NULL AND label <> 'bird'") == [1, 7]


def test_an_unfinished_annotation_names_the_command_that_finishes_it(data):
    score(data, [0.5] * 8, shards=slice(2))
    assert f"prep score {data} --model a/clip" in prep(
        "select", data, "--dry-run", "--where", "score > 0", status=2
    )
    assert "score" not in columns(data)


@pytest.mark.parametrize(
    ("expression", "named"),
    [
        ("lable = 'cat'", '"aesthetic score", id, label'),
        ("id > 5", "is text, as it holds '007'"),
        ("aesthetic score > 5", "double quotes"),
        ("label > 5", "is text, as it holds 'cat'"),
        ("label::INT > 5", "Could not convert"),
        ("unnest([row, row]) > 0", "one value"),
        ("true; COPY samples TO '{file}'", "statement"),
        ("(SELECT count(*) FROM read_text('{file}')) > 0", "disabled"),
        ("(SELECT count(*) FROM '{file}') > 0", "{file}"),
        ("(SELECT count(*) FROM query('COPY samples TO ''{file}''')) > 0", "SELECT"),
    ],
)
def test_a_wrong_expression_is_explained_and_touches_no_file(data, tmp_path, expression, named):
    (file := tmp_path / "mine.csv").write_text("a\n1\n")
    with pytest.raises(UsageError) as error:
        where(data, expression.format(file=file))
    assert named.format(file=file) in str(error.value)
    assert file.read_text() == "a\n1\n"


def test_a_damaged_annotation_is_not_taken_for_an_unfinished_one(data):
    annotate(data, "note", {"kind": "function"}, list("abcdefgh"))
    file = data / Annotation(Selection(data).store, "note").file(Selection(data).shards[-1])
    sound = file.read_bytes()
    file.write_bytes(sound[:4] + b"\xff" * 20 + sound[24:])
    printed = prep("select", data, "--dry-run", "--where", "note = 'a'", status=1)
    assert f"{file} is damaged: move it away" in printed
