"""`--dedup --similar` among a million embeddings, held to the exact pairs of some of them."""

import sys

import numpy as np
import pyarrow.parquet as pq

from benchmarks import commands
from benchmarks.harness import Bench
from benchmarks.tables import SHARD_SIZE, keys_of, write_tables
from benchmarks.vectors import SIZE, clustered
from prep.dataset.annotations import Annotation
from prep.dataset.embeddings import embeddings, vector_column
from prep.dataset.reader import Selection
from prep.media.store import Store

_COSINE = 0.92
_CHECKED = 5000  # samples that are compared with every other
_SELECT = f"""
import sys, pyarrow.parquet
from prep.copies import confirm
from prep.curate.select import select_dataset
confirm.groups = lambda looks: []  # These samples have no pictures. `curation` times the hashes.
result = select_dataset(sys.argv[1], dedup=True, similar={_COSINE}, dry_run=True)
pyarrow.parquet.write_table(result.pairs, sys.argv[2])
"""


def run(bench: Bench, count: int = 1_000_000) -> None:
    out, checked, queries = bench.scratch / "vectors", np.arange(0, count, count // _CHECKED), []
    annotation, origin = Annotation(Store(out), "embedding"), {"kind": "embedding", "model": "a model"}
    for shard, vectors in zip(write_tables(out, count), clustered(count, SHARD_SIZE), strict=True):
        annotation.write(
            shard, origin, keys_of(out, shard).append_column("embedding", vector_column(vectors))
        )
        queries.append(vectors[:: count // _CHECKED].copy())
    done = commands.execute(sys.executable, "-c", _SELECT, out, bench.scratch / "pairs")
    bench.note(f"Near copies among {count:,} vectors of {SIZE} (target 300 s, 2 GB)", done.costs())

    dropped = np.zeros(count, bool)
    dropped[[int(key[:9]) for key in pq.read_table(bench.scratch / "pairs")["key"].to_pylist()]] = True
    ours, theirs, asked = [], [], np.concatenate(queries)
    for number, vectors in enumerate(embeddings(Selection(out))[1]):
        rows, columns = np.nonzero(asked @ vectors.T >= _COSINE)
        ours.append(checked[rows])
        theirs.append(number * SHARD_SIZE + columns)
    later, earlier = np.concatenate(ours), np.concatenate(theirs)
    later, earlier = later[earlier < later], earlier[earlier < later]
    # A pair is settled when either of them goes, and that is easy in a large group. The test of the search is
    # the pairs whose earlier sample stayed: there the later one goes only if a match was found.
    decisive = np.unique(later[~dropped[earlier]])
    bench.note(
        f"Exact pairs at {_COSINE}, of {_CHECKED:,} samples (target 98%)",
        f"{np.mean(dropped[later] | dropped[earlier]):.2%} of {len(later):,} are settled;"
        f" {dropped[decisive].mean():.2%} of the {len(decisive):,} with a kept match were found;"
        f" {len(np.setdiff1d(checked[dropped[checked]], decisive))} went without one;"
        f" {dropped.mean():.1%} dropped",
    )
