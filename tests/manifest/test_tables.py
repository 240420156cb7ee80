import csv
import gzip
import json
import tracemalloc

import duckdb
import pytest

from prep import UsageError
from tests.manifest.reading import manifest, put, read
from tests.servers import http_server

CLEAN = 'video,caption,start,end\n007.mp4,NA,1.5,80.88\nb.mp4,"café, ""two""\nlines",,\n'
ROWS = [("007.mp4", "NA", 1.5, 80.88), ("b.mp4", 'café, "two"\nlines', None, None)]
SEMICOLONS = 'video;caption;start;end\n007.mp4;NA;1,5;80,88\nb.mp4;"café, ""two""\nlines";;\n'
OBJECTS = [dict(zip(("video", "caption", "start", "end"), row, strict=True)) for row in ROWS]
SAVED = {
    "clean.csv": CLEAN,
    "bom.csv": "\ufeff" + CLEAN,
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "semicolons.csv": SEMICOLONS,
    "excel.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace("1,5", "1.5").replace("80,88", "80.88").replace(";", "\t"),
    "case.CSV": CLEAN.replace("video,caption,start,end", "Video Path, CAPTION ,Start Time,End Time"),
    "title.csv": "My clips,,,\n\n" + CLEAN,
    "blanks.csv": CLEAN.replace("\nb.mp4", "\n\n,,,\nb.mp4") + "\n,,,\n",
    "clock.csv": CLEAN.replace("1.5,80.88", "00:01.5,0:01:20.880"),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "lines.jsonl": "\n\n".join(map(json.dumps, OBJECTS)),
    "array.json": json.dumps(OBJECTS, indent=1),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name):
    assert read(put(tmp_path, {name: SAVED[name]})) == ROWS


def test_parquet(tmp_path):
    duckdb.read_json(str(put(tmp_path, {"m.json": json.dumps(OBJECTS)}))).to_parquet(
        str(tmp_path / "m.parquet")
    )
    assert read(tmp_path / "m.parquet") == ROWS


def test_another_encoding_is_named_or_asked_for(tmp_path):
    for encoding in ("cp1252", "utf-16"):
        assert read(put(tmp_path, {"m.csv": CLEAN.encode(encoding)}), encoding=encoding) == ROWS
    with pytest.raises(UsageError, match="--encoding"):
        read(tmp_path / "m.csv")
    _, rejection = manifest(put(tmp_path, {"m.csv": CLEAN.encode("cp1252")})).rows()
    assert "--encoding" in rejection.message


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("b.mp4,one,too,many,cells", "malformed_row"),
        ('b.mp4,"never closed,1,2', "malformed_row"),
        (",no media,1,2", "malformed_row"),
        ("b.mp4,x,soon,2", "bad_span"),
        ("b.mp4,x,-1,2", "bad_span"),
        ('b.mp4,x,"1,500",2000', "bad_span"),
        ("b.mp4," + "x" * 5_000_000 + ",1,2", "too_large"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_row_is_rejected_with_its_line_and_shifts_no_other(tmp_path, line, reason):
    path = put(tmp_path, {"m.csv": f"video,caption,start,end\na.mp4,first,0,1\n{line}\nc.mp4,last,2,3\n"})
    assert read(path) == [("a.mp4", "first", 0, 1), reason, ("c.mp4", "last", 2, 3)]
    assert "m.csv, line 3" in list(manifest(path).rows())[1].message


def test_bad_json_lines_cost_only_themselves(tmp_path):
    good, deep = (
        json.dumps(OBJECTS[0]),
        '{"video": "a.mp4", "caption": "a", "x": ' + "[" * 9999 + "]" * 9999 + "}",
    )
    path = put(tmp_path, {"m.jsonl": "\n".join([good, "{broken", "[1]", deep, good])})
    assert read(path) == [ROWS[0], "malformed_row", "malformed_row", "too_large", ROWS[0]]


def test_flags_name_the_columns_and_the_others_are_kept(tmp_path):
    path = put(tmp_path, {"m.csv": "a,b,c,rating\nx.mp4,words,2,007\n"})
    with pytest.raises(UsageError, match="--media-column"):
        manifest(path)
    with pytest.raises(UsageError, match="'z'"):
        manifest(path, media_column="a", caption_column="z")
    [record] = manifest(path, media_column="a", caption_column="B", end_column="c").rows()
    assert (record.media.location, record.caption, record.end) == (str(tmp_path / "x.mp4"), "words", 2)
    assert json.loads(record.extra) == {"rating": "007"}


def test_split_and_limit_leave_rows_their_numbers(tmp_path):
    lines = (f"{n}.mp4,x,{'train' if n % 2 else 'test'}\n" for n in range(6))
    path = put(tmp_path, {"m.csv": "video,caption,split\n" + "".join(lines)})
    assert [row and row[0] for row in read(path, split="train", limit=2)] == [
        None,
        "1.mp4",
        None,
        "3.mp4",
        None,
        None,
    ]
    with pytest.raises(UsageError, match="train"):
        read(path, split="val")


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json"])
def test_a_manifest_is_not_held_in_memory(tmp_path, suffix):
    path, form = tmp_path / f"m.{suffix}", "(ARRAY true)" if suffix == "json" else ""
    rows = "SELECT 'a.mp4' AS video, repeat('word ', 1000) AS caption FROM range(10000)"
    duckdb.sql(f"COPY ({rows}) TO '{path}' {form}")
    tracemalloc.start()
    count, (_, peak) = sum(1 for _ in manifest(path).rows()), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 10000
    assert peak < path.stat().st_size / 2


def test_nan_is_an_empty_time_and_infinity_a_wrong_one(tmp_path):
    lines = [
        f'{{"video": "a.mp4", "caption": "c", "start": {word}, "end": 2}}' for word in ("NaN", "Infinity")
    ]
    assert read(put(tmp_path, {"m.jsonl": "\n".join(lines)})) == [("a.mp4", "c", None, 2), "bad_span"]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("columns", ["video caption", "caption video", "video caption note"])
def test_a_quoted_caption_of_several_lines_is_one_row_whatever_it_mentions(tmp_path, separator, columns):
    captions = [
        "From:\nb.mp4| take two\nand others",
        "From:\nb.mp4| take two",
        "See\n\nb.mp4|x\nc.mp4|y\nend",
    ]
    captions = [caption.replace("|", separator) for caption in captions]
    with (tmp_path / "m.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, columns.split(), "n", delimiter=separator)
        writer.writeheader()
        writer.writerows({"video": "a.mp4", "caption": caption} for caption in captions)
    assert read(tmp_path / "m.csv") == [("a.mp4", caption, None, None) for caption in captions]


def test_two_stray_quotes_do_not_swallow_the_rows_between_them(tmp_path):
    text = 'video,caption\na.mp4,"one\nb.mp4,two\nc.mp4,a 12"\n'
    later = [("b.mp4", "two", None, None), ("c.mp4", 'a 12"', None, None)]
    assert read(put(tmp_path, {"m.csv": text})) == ["malformed_row", *later]
    assert read(put(tmp_path, {"m.tsv": text.replace(",", "\t")})) == [("a.mp4", '"one', None, None), *later]


@pytest.mark.parametrize(("ranges", "padding"), [(False, 1), (True, 200_000), (False, 200_000)])
def test_parquet_over_http(tmp_path, ranges, padding):
    cells = "DATE '2020-01-02' AS day, 1.50 AS price, {'a': [1]} AS deep"
    noise = f"(SELECT string_agg(md5(range::VARCHAR)) FROM range({padding}))::BLOB AS noise"
    query = f"SELECT 'a.mp4' AS video, 'one' AS caption, {cells}, {noise}"
    duckdb.sql(query).to_parquet(str(tmp_path / "m.parquet"), compression="uncompressed")
    data = (tmp_path / "m.parquet").read_bytes()

    def get(handler):
        if ranges and "Range" in handler.headers:
            first, last = map(int, handler.headers["Range"].removeprefix("bytes=").split("-"))
            return handler.answer(206, data[first : last + 1])
        return handler.answer(200, data)

    with http_server(get) as url:
        [row] = manifest(f"{url}/m.parquet?signature=[a]*").rows(locate=False)
    assert (row.source, row.caption) == ("a.mp4", "one")
    assert row.extra == '{"day": "2020-01-02", "price": 1.5, "deep": {"a": [1]}}'
