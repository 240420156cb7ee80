"""The memory of `report` and `select` on 60,000 shards, as links to one shard of one sample."""

from benchmarks import commands
from benchmarks.harness import Bench
from benchmarks.tables import repeat_first_shard


def run(bench: Bench, count: int = 60_000) -> None:
    manifest = commands.write_manifest(bench.scratch / "one.csv", [(bench.videos[0], "a caption")])
    commands.build(manifest, "--size", 32, "--frames", 2)
    repeat_first_shard(out := manifest.with_suffix(".out"), count)
    for verb, *flags in (("report",), ("select", bench.scratch / "all", "--where", "motion >= 0")):
        bench.note(f"`{verb}` on {count:,} shards (target 300 MB)", commands.prep(verb, out, *flags).costs())
