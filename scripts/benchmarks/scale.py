"""Planning and resuming large tables: 30,000 rows for each of `--seconds`, and a million for memory.

`PREP_BASELINE` names the folder that holds another version's `prep/`, to race against.
"""

import csv
import json
import os
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import duckdb
import pyarrow.parquet as pq

from benchmarks import commands
from benchmarks.harness import Bench, Timing

_CAPTION = "'clip ' || n || if(n % 3 = 0, ', in which', ' shows') || ' a dog that runs in a park' AS caption"
# The media's name, and the other columns.
_SHAPES = {
    "paths and spans": ("printf('videos/%05d/%d.mp4', n // 1000, n)", f'{_CAPTION}, 1 AS start, 5 AS "end"'),
    "URLs and three more columns": (
        "'https://example.invalid/photos/' || md5(n::VARCHAR) || '.jpg'",
        f"{_CAPTION}, 200 + n % 800 AS width, 300 + n % 500 AS height, n % 9973 / 1e4 AS similarity",
    ),
}
_SCRIPT = "a script that only copies the rows to JSON lines"


def run(bench: Bench) -> None:
    count, baseline = int(30_000 * bench.seconds), os.environ.get("PREP_BASELINE")
    for shape, suffix in zip(_SHAPES, (".csv", ".parquet"), strict=True):
        large, small = (_table(bench, shape, suffix, rows) for rows in (count + 2, 2))
        contenders: dict[str, Callable[[], object]] = {"prep": partial(_planning, large, small, "")}
        if baseline:
            contenders["the baseline"] = partial(_planning, large, small, baseline)
        contenders[_SCRIPT] = partial(_copy, large)
        aside = {_SCRIPT: "it checks, groups and places nothing"} if baseline else {}
        bench.race(f"Planning {suffix[1:]} with {shape}", contenders, items=count, unit="rows", aside=aside)
    table = _table(bench, "paths and spans", ".csv", count := int(100_000 * bench.seconds))
    for step in ("Planning", "Resuming"):
        done = _build(table, "")
        size = sum(file.stat().st_size for file in table.with_suffix(".out").glob("plan/*.*"))
        figure = f"{done.seconds:.1f} s, driver {done.own_mb:.0f} MB, plan {size / 1e6:.0f} MB"
        bench.note(f"{step} {count:,} rows, the whole command", figure)


def _table(bench: Bench, shape: str, suffix: str, count: int) -> Path:
    """Only its first file exists."""
    (media, others), path = _SHAPES[shape], bench.scratch / f"{count}{suffix}"
    clip = min(bench.videos, key=lambda video: video.stat().st_size)
    query = f"SELECT if(n = 0, ?, {media}) AS media, {others} FROM range(?) AS numbers(n)"
    rows = duckdb.sql(query, params=[str(clip), count])
    (rows.write_csv if suffix == ".csv" else rows.write_parquet)(str(path))
    return path


def _build(table: Path, version: str) -> commands.Finished:
    """A budget of no rejections ends the command at its first result. No URL is requested."""
    path = ["env", f"PYTHONPATH={version}"] if version else []
    arguments = "build", table, table.with_suffix(".out"), "--max-rejected", 0
    return commands.execute(*path, sys.executable, "-m", "prep", *arguments, status=1)


def _planning(large: Path, small: Path, version: str) -> Timing:
    """What a table of two rows takes is the start of the command, and is left out."""
    done, start = _build(large, version), _build(small, version)
    for table in (large, small):
        assert table.with_suffix(".out").joinpath("plan/000.json").exists()
        shutil.rmtree(table.with_suffix(".out"))
    return Timing(done.seconds - start.seconds, done.own_mb)


def _copy(table: Path) -> None:
    with table.open(newline="") as file, table.with_suffix(".jsonl").open("w") as out:
        if table.suffix == ".csv":
            rows = csv.DictReader(file)
        else:
            rows = (row for batch in pq.ParquetFile(table).iter_batches(4096) for row in batch.to_pylist())
        out.writelines(f"{json.dumps(row)}\n" for row in rows)
