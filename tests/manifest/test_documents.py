import json
import random

import pytest

from prep import UsageError
from prep.manifest.formats import documents
from tests.manifest.reading import manifest, put, read

GOOD = '{"video": "a.mp4", "caption": "good"}'
ROW = ("a.mp4", "good", None, None)
# Values that Python reads, and that a strict or a C parser refuses or changes.
VALUES = [
    *(
        "NaN",
        "Infinity",
        "-Infinity",
        "1.50",
        "1E5",
        "-0.0",
        "1e400",
        "0.30000000000000004",
        "9" * 40,
        "true",
    ),
    *(
        '"a\tb\nc"',
        r'"\ud83d\ude00"',
        r'"\u0000"',
        r'"\\"',
        r'"\"NaN\",]"',
        '"é\ufeff"',
        r'{"\u0000": [null, {}]}',
    ),
]


@pytest.mark.parametrize("block", [1, 7, 2**16])
def test_cells_are_what_python_reads_wherever_a_block_ends(tmp_path, monkeypatch, block):
    monkeypatch.setattr(documents, "_BLOCK", block)
    rng = random.Random(block)
    cells = ["[" + ",".join(rng.sample(VALUES, len(VALUES))) + "]" for _ in range(10)]
    text = "\ufeff[" + "".join(f'{GOOD[:-1]}, "x": {cell}}},\r\n' for cell in cells) + "]"
    constants = {"NaN": None, "Infinity": "Infinity", "-Infinity": "-Infinity"}
    values = [json.loads(cell, strict=False, parse_constant=constants.get) for cell in cells]
    for encoding in ("utf-8", "utf-16-le"):
        rows = manifest(put(tmp_path, {"m.json": text.encode(encoding)}), encoding=encoding).rows()
        assert [row.extra for row in rows] == [json.dumps({"x": x}, ensure_ascii=False) for x in values]


BAD_CELLS = {
    "high surrogate": (r'"\ud83d\u0041"', "malformed_row"),
    "low surrogate": (r'"a\ude00"', "malformed_row"),
    "not UTF-8": ('"caf\udce9"', "malformed_row"),
    "unknown escape": (r'"C:\data"', "malformed_row"),
    "long number": ("1" * 5000, "malformed_row"),
    "long string": ('"' + ("x" * 997 + r"\"]") * 9000 + '"', "too_large"),
    "long list": (json.dumps(["x" * 1000] * 4500), "too_large"),
    "deep list": ("[" * 9999 + "]" * 9999, "too_large"),
}


@pytest.mark.parametrize("name", BAD_CELLS)
@pytest.mark.parametrize("form", ["[%s, %s, %s]", '{"a": %s, "b": %s, "c": %s}'], ids=["list", "keyed"])
def test_one_bad_item_costs_only_its_own_row(tmp_path, form, name):
    cell, reason = BAD_CELLS[name]
    text = form % (GOOD, f'{{"video": "b.mp4", "caption": {cell}}}', GOOD)
    assert read(put(tmp_path, {"m.json": text.encode(errors="surrogateescape")})) == [ROW, reason, ROW]


@pytest.mark.parametrize("end", ["", "}", "]x", " 1]"])
def test_broken_syntax_is_refused_with_its_line(tmp_path, end):
    with pytest.raises(UsageError, match=r"^m\.json, line 3.*not valid JSON"):
        read(put(tmp_path, {"m.json": f"[\n{GOOD},\n{GOOD}{end}"}))


def test_a_document_past_the_limit_is_refused_unread(tmp_path):
    with (path := put(tmp_path, {"m.json": f"[{GOOD}"})).open("ab") as file:
        file.truncate(2**34 + 1)  # the rest is a hole, which takes no space
    with pytest.raises(UsageError, match=r"17,179,869,184.*JSON Lines"):
        manifest(path)
