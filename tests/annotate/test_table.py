import datetime
import json
import shutil
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prep import UsageError, build_dataset
from prep import open as open_dataset
from prep.manifest.entries import MAX_ROW_CHARACTERS
from tests.annotate.tiny import stored
from tests.built import write_manifest
from tests.commands import prep_here as prep

KEYS = [f"{row:09d}_0000" for row in (0, 2, 3, 6, 7, 8, 9)]
A, B = KEYS[5], KEYS[0]
ROWS = [
    {"key": A, "aesthetic score": 5.5, "stars": 3, "safe": True, "note": "café, open", "code": "007"},
    {"key": B, "aesthetic score": 4, "stars": None, "safe": False, "note": "dog.mp4", "code": "12"},
]
PLAIN = (
    f'key,aesthetic score,stars,safe,note,code\n{A},5.5,3,true,"café, open",007\n{B},4,,false,dog.mp4,12\n'
)
FILES = {
    "plain.csv": PLAIN,
    "excel.csv": "\ufeffMy ratings;;;;;\r\n\r\nKey;aesthetic score;stars;safe;note;code\r\n"
    f"{A};5,5;3;TRUE;café, open;007\r\n;;;;;\r\n {B} ;4;#N/A;FALSE;dog.mp4;12\r\n",
    "pandas.tsv": "\tcode\tkey\taesthetic score\tstars\tsafe\tnote\n"
    f"0\t007\t{A}\t5.5\t3\tTrue\tcafé, open\n1\t12\t{B}\t4.0\tNaN\tFalse\tdog.mp4\n",
    "lines.jsonl": "\n".join(json.dumps({k: v for k, v in row.items() if v is not None}) for row in ROWS),
    "list.json": json.dumps(ROWS, indent=1),
    "typed.parquet": None,
}


@pytest.mark.parametrize("name", FILES)
def test_a_table_joins_on_key_as_people_save_it(name, out, tmp_path):
    if FILES[name] is None:
        pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / name)
    else:
        (tmp_path / name).write_bytes(FILES[name].encode())
    prep("annotate", out, tmp_path / name, "--name", "mine")
    expected = {column: [ROWS[1][column], *[None] * 4, ROWS[0][column], None] for column in ROWS[0]}
    assert stored(out, "mine") == expected | {"key": KEYS}


def test_its_columns_select_and_unknown_repeated_and_missing_keys_are_told(out, tmp_path):
    rows = f"{A},5.5,2024-02-29\nother,9,\n{B},4,\n{A},5.5,2024-02-29\n"
    (table := tmp_path / "ratings.csv").write_text(f"key,aesthetic score,seen\n{rows}")
    printed = prep("annotate", out, table)
    assert "left out: 1 ('other')" in printed
    assert f"same values each time: 1 ('{A}')" in printed
    assert f"get NULL: 5 ('{KEYS[1]}', " in printed
    assert stored(out, "table_ratings")["seen"][5] == datetime.date(2024, 2, 29)
    assert "Kept 1 of 7" in prep("select", out, tmp_path / "good", "--where", '"aesthetic score" > 5')

    assert "All samples have columns" in prep("annotate", out, table)
    table.write_text(f"key,aesthetic score\n{B},6\n")
    assert "--replace" in prep("annotate", out, table, status=2)
    prep("annotate", out, table, "--replace")
    assert stored(out, "table_ratings") == {"key": KEYS, "aesthetic score": [6] + [None] * 6}


def test_a_row_of_units_leaves_numbers_alone_and_a_cell_that_makes_text_is_named(out, tmp_path):
    rows = f";points;;\n{A};5,5;1.200;#DIV/0!\n{B};4;3;2\nTotal;9,5 in all;;\n"
    (table := tmp_path / "t.csv").write_text(f"key;beauty;views;ratio\n{rows}")
    printed = prep("annotate", out, table)
    assert "views has numbers, but is kept as text because it also holds '1.200'" in printed
    assert "holds '#DIV/0!'" in printed
    assert [cells[5] for cells in stored(out, "table_t").values()] == [A, 5.5, "1.200", "#DIV/0!"]


def test_a_taken_name_can_be_left_out_or_given_a_prefix(out, tmp_path):
    (table := tmp_path / "t.csv").write_bytes(f"key,caption,stars\n{B},café,1\n".encode("cp1252"))
    command = "annotate", out, table, "--encoding", "cp1252"
    assert "--prefix or --column" in prep(*command, status=2)
    assert "beside key it has caption, stars" in prep(*command, "--column", "moons", status=2)
    prep(*command, "--column", "stars")
    prep(*command, "--prefix", "my_", "--name", "again")
    assert list(stored(out, "table_t")) == ["key", "stars"]
    assert stored(out, "again")["my_caption"][0] == "café"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", f"key,a\n{A},1\n{A},2\n", f"repeats the key {A} with other values"),
        ("t.csv", f"id,a\n{A},1\n", "needs one column called key"),
        ("t.csv", "key,a\n7,1\n", "its first key is '7'"),
        ("t.csv", "key,a\n", "it has no rows"),
        ("t.csv", f"key\n{A}\n", "no column beside key"),
        ("t.csv", f"key,a,a\n{A},1,2\n", "two columns called 'a'"),
        ("t.csv", f"key,a,A\n{A},1,2\n", "'A' is taken"),
        ("t.csv", f"key,a\n{A},1\n{B},1,2\n", "line 3: the row has 3 cells"),
        ("t.csv", f"key,a\n{A},b\n{B},caf\xe9\n", "line 3: column 'a' cannot hold"),
        (
            "t.jsonl",
            f'{{"key": "{A}", "a": 1}}\n{{"key": "{B}", "a": "b"}}\n',
            "line 2: column 'a' cannot hold 'b'",
        ),
        ("t.jsonl", f'{{"key": "{A}", "a": {{}}}}\n', "cannot be stored"),
        ("t.json", json.dumps({A: {"a": 1}}), "needs one column called key"),
        ("t.parquet", "PAR1 and no more", "cannot read"),
    ],
)
def test_a_table_that_is_unclear_is_refused_with_the_cause(name, text, message, out, tmp_path):
    (tmp_path / name).write_bytes(text.encode("latin-1"))
    assert message in prep("annotate", out, tmp_path / name, status=2)
    assert not list(out.glob("annotations/*/*"))


def test_half_floats_can_be_used_and_a_type_that_cannot_is_refused(out, tmp_path):
    halves = pa.array([0.5, 1.5]).cast(pa.float16())
    table = {"key": [A, B], "half": halves, "vector": pa.FixedSizeListArray.from_arrays(halves, 1)}
    table["inner"] = pa.StructArray.from_arrays([pa.ListArray.from_arrays([0, 1, 2], halves)], ["x"])
    table["huge"] = pa.array([1, 2]).cast(pa.decimal256(60))
    pq.write_table(pa.table(table), file := tmp_path / "t.parquet")
    assert "'huge' holds decimal256" in prep("annotate", out, file, status=2)
    prep("annotate", out, file, "--column", "half", "--column", "vector", "--column", "inner")
    condition = f"half + vector[1] + \"inner\".x[1] = 4.5 AND key = '{B}'"
    assert "keep 1 of 7" in prep("select", out, "--dry-run", "--where", condition)


@pytest.mark.parametrize("form", ["lines", "one long line"])
def test_json_is_known_by_its_content_and_keeps_its_types(form, out, tmp_path):
    rows = [{"key": B, "tags": ["a"], "code": "12"}]
    padding = " " * MAX_ROW_CHARACTERS
    text = json.dumps(rows[0]) if form == "lines" else f"{json.dumps(rows)[:-1]}{padding}]"
    (tmp_path / "t.json").write_text(text)
    prep("annotate", out, tmp_path / "t.json")
    assert {name: cells[0] for name, cells in stored(out, "table_t").items()} == rows[0]


def test_json_may_have_an_infinity_among_numbers_and_a_column_called_1(out, tmp_path):
    (tmp_path / "t.json").write_text(json.dumps([{"1": float("inf"), "key": B}, {"1": 31.5, "key": A}]))
    prep("annotate", out, tmp_path / "t.json")
    assert stored(out, "table_t")["1"] == [float("inf"), *[None] * 4, 31.5, None]


def test_a_first_column_called_1_is_not_taken_for_row_numbers(out, tmp_path):
    (tmp_path / "t.csv").write_text(f"1,2,key\n0.25,0.75,{B}\n")
    prep("annotate", out, tmp_path / "t.csv")
    assert [cells[0] for cells in stored(out, "table_t").values()] == [B, 0.25, 0.75]


def test_a_table_that_was_read_in_the_wrong_encoding_can_be_replaced(out, tmp_path):
    (table := tmp_path / "t.csv").write_bytes(f"key,word\n{B},кот\n".encode("cp1251"))
    prep("annotate", out, table, "--encoding", "cp1252")
    prep("annotate", out, table, "--encoding", "cp1251", "--replace")
    assert stored(out, "table_t")["word"][0] == "кот"


def test_a_cell_has_the_type_that_it_has_in_a_manifest(out, tmp_path):
    cells = {
        "+5": 5,
        "+0.5": 0.5,
        "+447700900123": "+447700900123",
        "007": "007",
        "9" * 19: "9" * 19,
        "-Infinity": float("-inf"),
        "TRUE": True,
        "2024-01-01": datetime.date(2024, 1, 1),
        "2024-02-30": "2024-02-30",
        "2024-01-01 10:00:00": datetime.datetime(2024, 1, 1, 10),
        "2024-01-01T10:00:00+02:00": datetime.datetime(2024, 1, 1, 8, tzinfo=datetime.UTC),
    }
    names, video = [f"c{at}" for at in range(len(cells))], open_dataset(out).table["source"][0].as_py()
    source = write_manifest(tmp_path / "m.csv", [(video, "a", *cells)], ("video", "caption", *names))
    build_dataset(source, tmp_path / "one", frames=1, size=16)
    data = open_dataset(tmp_path / "one")
    data.annotate(write_manifest(tmp_path / "t.csv", [(B, *cells)], ("key", *names)), prefix="t_")
    theirs, ours = data.table.select(names), data.table.select([f"t_{name}" for name in names])
    assert theirs.schema.types == ours.schema.types
    assert [*theirs.to_pylist()[0].values()] == [*ours.to_pylist()[0].values()] == [*cells.values()]


@pytest.mark.parametrize("form", ["DataFrame", "indexed", "Arrow"])
def test_a_table_in_memory(form, out):
    frame = pd.DataFrame({"key": ["other", A, B], "stars": [9, 3, None], "kind": pd.Categorical([*"xyz"])})
    table = {
        "DataFrame": frame.iloc[[2, 0, 1]],
        "indexed": frame.set_index("key"),
        "Arrow": pa.table(frame),
    }
    data = open_dataset(out)
    assert [data.annotate(table[form]).annotated for _ in range(2)] == [7, 0]
    assert stored(out, "table_stars") == {
        "key": KEYS,
        "stars": [None] * 5 + [3, None],
        "kind": ["z", *[None] * 4, "y", None],
    }
    with pytest.raises(UsageError, match="replace"):
        data.annotate(frame.assign(stars=1))
    with pytest.raises(UsageError, match="the int is neither"):
        data.annotate(5)


def test_a_source_s_row_goes_to_all_its_clips_but_not_to_a_namesake(out, tmp_path):
    videos = [Path(one) for one in open_dataset(out).table["source"].to_pylist()]
    for batch, video in {"one": videos[0], "two": videos[1]}.items():
        (tmp_path / batch).mkdir()
        shutil.copy(video, tmp_path / batch / "0.mp4")
    rows = [("0.mp4", "a", 0, 1), (videos[2], "b", 0, 1), ("0.mp4", "c", 1, 2)]
    build_dataset(write_manifest(tmp_path / "one/m.csv", rows), new := tmp_path / "new", frames=1, size=16)
    (table := tmp_path / "t.csv").write_text("Source,key,stars\n0.mp4,theirs,5\nabsent.mp4,theirs,1\n")
    assert "Unknown sources" in prep("annotate", new, table, "--on", "source", "--column", "stars")
    found = open_dataset(new).table.select(["caption", "stars"]).to_pylist()
    assert {one["caption"]: one["stars"] for one in found} == {"a": 5, "b": None, "c": 5}

    build_dataset(write_manifest(tmp_path / "two/m.csv", rows[:1]), new, append=True, frames=1, size=16)
    with pytest.raises(UsageError, match="source of several different files"):
        open_dataset(new).annotate(pa.table({"source": ["0.mp4"], "views": [1]}))
