"""`prep select --dry-run` among ten million samples."""

import json
from contextlib import closing

import numpy as np

from benchmarks import commands
from benchmarks.harness import Bench
from benchmarks.tables import SHARD_SIZE, keys_of, write_tables
from prep.columns.manifest import ORIGIN
from prep.columns.sources import MANIFEST
from prep.curate.table import SampleTable
from prep.dataset.annotations import SCORE, Annotation
from prep.dataset.reader import DatasetReader
from prep.media.store import Store


def run(bench: Bench, count: int = 10_000_000) -> None:
    out, random = bench.scratch / "rows", np.random.default_rng(0)
    shards = write_tables(out, count)
    cells = [
        {"aesthetic score": f"{random.normal(5):.4f}", "label": f"class {n % 700}"} for n in range(SHARD_SIZE)
    ]
    with closing(SampleTable(DatasetReader(out))) as table:
        own = table.manifest.table([""] * SHARD_SIZE, enumerate(map(json.dumps, cells)), {})
    with (bench.scratch / "keys.txt").open("w") as listed:
        for shard in shards:
            keys = keys_of(out, shard)
            scores = keys.append_column(SCORE, [random.random(SHARD_SIZE, np.float32)])
            Annotation(Store(out), SCORE).write(shard, {"kind": "score", "model": "a model"}, scores)
            Annotation(Store(out), MANIFEST).write(shard, ORIGIN, own.set_column(0, "key", keys["key"]))
            listed.writelines(f"{key}\n" for key in keys["key"].to_pylist()[::10])

    for flags in (
        ("--where", "motion > 0.01 and duration > 2"),
        ("--top", 0.3, "--by", "score"),
        ("--cap", 2, "--per", "source"),
        ("--keys", listed.name),
        (
            "--where",
            '"aesthetic score" > 4',
            "--cap",
            count // 1000,
            "--per",
            "label",
            "--top",
            0.3,
            "--by",
            "score",
        ),
        ("--split", "val"),
    ):
        done = commands.prep("select", out, "--dry-run", *flags)
        steps = " ".join(flag for flag in map(str, flags) if flag.startswith("--"))
        bench.note(f"{steps} among {count:,} (target seconds, 1 GB)", done.costs())
