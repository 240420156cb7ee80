"""Damaged manifests give rows or a refusal that names the file, and damage to one row spares the others."""

import json
import random

import duckdb
import pytest

from prep import UsageError
from tests.manifest.reading import put, put_tar, read
from tests.mutation import mangled

ROWS = [(f"{n}.mp4", f"take, number {n}", n, n + 1) for n in range(12)]
OBJECTS = [json.dumps(dict(zip(("video", "caption", "start", "end"), row, strict=True))) for row in ROWS]

# What stands before the rows, each row's text, and what stands between and after them.
TEXTS = {
    "m.csv": ("video,caption,start,end\n", ['{},"{}",{},{}'.format(*row) for row in ROWS], "\n", "\n"),
    "m.tsv": ("video\tcaption\tstart\tend\n", ["\t".join(map(str, row)) for row in ROWS], "\n", "\n"),
    "panda.csv": (
        "videoID,url,timestamp,caption\n",
        ["""{0},,"[[{2}, {3}]]","['{1}']\"""".format(*row) for row in ROWS],
        "\n",
        "\n",
    ),
    "m.jsonl": ("", OBJECTS, "\n", "\n"),
    "m.json": ("[", OBJECTS, ",\n", "]"),
    "keyed.json": ("{", [f'"{n}": {row}' for n, row in enumerate(OBJECTS)], ",\n", "}"),
    "m.srt": (
        "",
        [f"{n}\n00:00:{n:02},000 --> 00:00:{n + 1:02},000\n{text}" for _, text, n, _ in ROWS],
        "\n\n",
        "\n",
    ),
}


def read_or_refuse(path):
    try:
        return read(path, locate=False)
    except UsageError as error:
        assert path.name in str(error)
        return None


@pytest.mark.parametrize("name", TEXTS)
def test_the_rows_around_a_mutated_one_come_out_right(tmp_path, name):
    before, texts, between, after = TEXTS[name]
    put(tmp_path, {"m.mp4": ""})
    right = [("m", *row[1:]) for row in ROWS] if name == "m.srt" else ROWS
    refused = 0
    for seed in range(80):
        rng, parts = random.Random(seed), [text.encode() for text in texts]
        parts[at] = mangled(parts[at := rng.randrange(1, len(parts))], rng, 30)
        data = before.encode() + between.encode().join(parts) + after.encode()
        rows = read_or_refuse(put(tmp_path, {name: data}))
        if rows is None:
            refused += 1
            with pytest.raises(ValueError):  # only a JSON document with broken syntax is refused whole
                json.loads(data.decode(errors="replace") if name.endswith(".json") else "0", strict=False)
            continue
        if name == "m.srt":  # a cue that loses its number and its times becomes text of the one before
            assert rows[at - 1] == "malformed_row" or rows[at - 1][1].startswith(right[at - 1][1]), seed
            rows[at - 1] = right[at - 1]
        assert rows[:at] == right[:at], seed
        assert rows[len(rows) - len(right[at + 1 :]) :] == right[at + 1 :], seed
    assert refused < 74


@pytest.mark.parametrize("name", [*TEXTS, "m.parquet", "m.tar"])
def test_a_mutated_manifest_is_read_or_refused(tmp_path, name):
    path = put(tmp_path, {name: "", "m.mp4": ""})
    if name == "m.parquet":
        duckdb.read_json(str(put(tmp_path, {"rows.jsonl": "\n".join(OBJECTS)}))).to_parquet(
            str(path), compression="uncompressed"
        )
    elif name == "m.tar":
        put_tar(path, {f"a.{n}.{kind}": OBJECTS[n] for n in range(4) for kind in ("mp4", "json")})
    else:
        before, texts, between, after = TEXTS[name]
        path.write_text(before + between.join(texts) + after)
    original, whole = path.read_bytes(), read(path, locate=False)
    assert len(whole) == (4 if name == "m.tar" else len(ROWS))
    seeds, right = range(25 if name == "m.parquet" else 70), 0
    for seed in seeds:
        path.write_bytes(mangled(original, random.Random(seed), 30))
        right += len(set(read_or_refuse(path) or []) & set(whole))
    assert right > len(seeds) * len(whole) / 20
