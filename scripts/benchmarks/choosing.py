"""`prep select` among ten million samples: its steps, and making and opening a view."""

import hashlib
import io
import json
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks import commands
from benchmarks.harness import Bench
from benchmarks.tables import SHARD_SIZE, keys_of, write_tables
from prep.columns.manifest import ORIGIN
from prep.columns.sources import MANIFEST
from prep.columns.table import SampleTable
from prep.dataset.annotations import SCORE, Annotation
from prep.dataset.info import INFO_FILE, ShardInfo
from prep.dataset.reader import Selection
from prep.media.store import Store


def run(bench: Bench, count: int = 10_000_000) -> None:
    out, random = bench.scratch / "rows", np.random.default_rng(0)
    shards = [_with_index(out, shard) for shard in write_tables(out, count)]
    (out / INFO_FILE).write_text(Selection(out).info.model_copy(update={"shards": shards}).model_dump_json())
    cells = [
        {"aesthetic score": f"{random.normal(5):.4f}", "label": f"class {n % 700}"} for n in range(SHARD_SIZE)
    ]
    with closing(SampleTable(Selection(out))) as table:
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

    for name, flags in (("all", ()), ("most", ("--where", "motion > 0.01 and duration > 2"))):
        done = commands.prep("select", out, view := bench.scratch / name, "--view", *flags)
        bench.note(f"a view of {name} of {count:,} samples (target 15 s)", done.costs())
        started = time.perf_counter()
        size = len(Selection(view))
        bench.note(f"opening that view of {size:,} (target 2 s)", f"{time.perf_counter() - started:.2f} s")


def _with_index(out: Path, shard: ShardInfo) -> ShardInfo:
    """A view notes the checksums of its samples, which the index holds."""
    index = np.zeros(shard.samples, [("key", "S14"), ("offset", "<u8"), ("size", "<u8"), ("crc32", "<u4")])
    index["key"] = keys_of(out, shard)["key"].to_pylist()
    np.save(file := io.BytesIO(), index)
    (out / "indexes").mkdir(exist_ok=True)
    (out / shard.index_file).write_bytes(file.getvalue())
    return shard.model_copy(update={"index_sha256": hashlib.sha256(file.getvalue()).hexdigest()})
