"""What goes into a batch: the loader's rate under each rule, its start among ten million, and `balance`."""

import hashlib
import io
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image

import prep
from benchmarks import commands
from benchmarks.harness import Bench, Race, Timing
from benchmarks.tables import write_tables
from prep.dataset.info import INFO_FILE
from prep.dataset.reader import Selection
from prep.dataset.tar import pack_sample
from prep.media.store import Store

BATCH, WORKERS, PHOTOS = 64, 2, 8192
RULES: dict[str, dict[str, Any]] = {
    "where": {"where": "row % 8 != 0"},
    "weights": {"weights": "0.25 + row % 4 / 2"},
    "distinct": {"distinct": "caption"},
    "all three": {
        "where": "row % 8 != 0",
        "weights": "0.25 + row % 4 / 2",
        "distinct": ["caption", "row // 4"],
    },
}
_START = """
import json, sys, time, prep
prep.Loader
started = time.process_time()
loader = prep.Loader(sys.argv[1], 256, **json.loads(sys.argv[2]))
next(loader._order(loader._progress).batches())
print(f"{time.process_time() - started:.1f}")
"""


def rates(bench: Bench, count: int = PHOTOS) -> None:
    """On photos, whose samples are the quickest to load, so that a rule's cost shows most."""

    def photo(number: int) -> bytes:
        blocks = np.random.default_rng(number).integers(0, 256, (28, 28, 3), np.uint8)
        Image.fromarray(blocks).resize((224, 224)).save(file := io.BytesIO(), "JPEG")
        return file.getvalue()

    def epochs(loader: prep.Loader) -> Callable[[], Timing]:
        def run() -> Timing:
            started = time.perf_counter()
            samples = sum(len(batch["keys"]) for _ in range(3) for batch in loader)
            return Timing((time.perf_counter() - started) * count / samples)

        return run

    rows = [{"image": photo(n), "caption": f"photo {n % (count // 3)}"} for n in range(count)]
    prep.build_dataset(rows, out := bench.scratch / "photos")
    loader = partial(prep.Loader, out, BATCH, num_workers=WORKERS)
    contenders = {name: epochs(loader(**rule)) for name, rule in ({"plain": {}} | RULES).items()}
    contenders["plain"]()
    runs = bench.measure(contenders)
    for name in RULES:
        bench.report(
            Race(f"Loader with {name}", count, "photos", 0.95, {one: runs[one] for one in (name, "plain")})
        )


def start(bench: Bench, count: int = 10_000_000) -> None:
    write_tables(out := bench.scratch / "rows", count)
    for name, rule in ({"no rule": {}} | RULES).items():
        done = commands.execute(sys.executable, "-c", _START, out, json.dumps(rule))
        figure = f"{done.output.strip()} s of CPU, {done.own_mb:.0f} MB with torch"
        bench.note(f"The first step's samples among {count:,}, with {name}", figure)


def balance(bench: Bench, counts: tuple[int, ...] = (500_000, 2_000_000), listed: int = 500_000) -> None:
    """Captions of twelve words, drawn by Zipf's law from 200,000. The concepts have one to three of them."""
    random = np.random.default_rng(0)
    letters = random.integers(ord("a"), ord("z") + 1, (200_000, 9), np.uint8)
    words = np.array([row.tobytes()[: 3 + number % 7].decode() for number, row in enumerate(letters)], object)

    def phrases(count: int, length: int) -> list[str]:
        return list(map(" ".join, words[(len(words) ** random.random((count, length))).astype(int) - 1]))

    concepts = [*words[::2], *phrases(listed, 2), *phrases(listed, 3)]
    (file := bench.scratch / "concepts.txt").write_text("\n".join(list(dict.fromkeys(concepts))[:listed]))
    for count in counts:
        out = bench.scratch / f"captions-{count}"
        _with_captions(out, count, lambda size: [f"{one.capitalize()}." for one in phrases(size, 12)])
        done = commands.prep("balance", out, "--concepts", file)
        figure = f"{count / done.cpu_seconds:,.0f} a second of CPU; {done.costs()}"
        bench.note(
            f"`balance` on {count:,} captions with {listed:,} concepts (target 100,000 a second)", figure
        )


def _with_captions(out: Path, count: int, captions: Callable[[int], list[str]]) -> None:
    """All the keys of a shard lead to one empty sample."""
    store, shards, packed = Store(out), [], pack_sample("0", {"json": b'{"extra": ["{}"]}'})
    for shard in write_tables(out, count):
        table = pq.read_table(out / shard.table_file)
        table = table.set_column(table.column_names.index("caption"), "caption", [captions(len(table))])
        pq.write_table(table, rows := io.BytesIO(), compression="zstd")
        entries = [(key, 0, len(packed), crc32(packed)) for key in table["key"].to_pylist()]
        fields = [("key", "S14"), ("offset", "u8"), ("size", "u8"), ("crc32", "u4")]
        np.save(index := io.BytesIO(), np.array(entries, fields))
        files = {
            shard.table_file: rows.getvalue(),
            shard.index_file: index.getvalue(),
            shard.tar_file: packed,
        }
        for name, data in files.items():
            store.write(name, data)
        digests = (hashlib.sha256(data).hexdigest() for data in files.values())
        shards.append(
            shard.model_copy(update=dict(zip(("table_sha256", "index_sha256"), digests, strict=False)))
        )
    (out / INFO_FILE).write_text(Selection(out).info.model_copy(update={"shards": shards}).model_dump_json())


def run(bench: Bench) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    rates(bench)
    torch.set_num_threads(threads)
    start(bench)
    balance(bench)
