"""The same clips from loose files, from a zip, a tar.gz and Parquet, and from each unpacked first."""

import math
import shutil
import sys
import tarfile
import time
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import commands
from benchmarks.harness import Bench, Race, Timing

_ROWS_IN_A_GROUP = 16
_UNPACK_PARQUET = """
import pathlib, sys, pyarrow.parquet
for batch in pyarrow.parquet.ParquetFile(sys.argv[1]).iter_batches(16, columns=["video"]):
    for cell in batch.column(0).to_pylist():
        pathlib.Path(sys.argv[2], cell["path"]).write_bytes(cell["bytes"])
"""


def run(bench: Bench) -> None:
    rows, loose = [(clip, "a caption") for clip in bench.videos], bench.scratch / "loose.csv"
    count = math.ceil(2 * bench.seconds / commands.build(commands.copies(loose, rows, 2)).seconds)
    commands.copies(loose, rows, count)
    links = loose.with_suffix(".links")
    clips = [links / f"{copy}-{clip.name}" for copy in range(count) for clip in bench.videos]
    shapes = {
        "zip": (_write_zip, partial(_unpack, "unzip", "-qo"), 0.95),
        "tar.gz": (_write_tar, partial(_unpack, "tar", "-xzf"), 0.85),
        "Parquet": (_write_parquet, _unpack_parquet, 0.95),
    }
    contenders: dict[str, Callable[[], object]] = {"loose files": partial(commands.build, loose)}
    for shape, (write, unpack, _) in shapes.items():
        (folder := bench.scratch / shape).mkdir()
        table = commands.write_manifest(folder / "m.csv", [(clip.name, "a caption") for clip in clips])
        container = write(folder, clips)
        contenders[shape] = partial(commands.build, container if shape == "Parquet" else table)
        contenders[f"{shape}, unpacked first"] = partial(_unpack_and_build, unpack, container, table)
    runs = bench.measure(contenders)
    for shape, (*_, target) in shapes.items():
        for peer, least in [("loose files", target), (f"{shape}, unpacked first", 1)]:
            pair = {f"prep, {name}": runs[name] for name in (shape, peer)}
            bench.report(Race(f"From {shape}, to {peer}", len(clips), "clips", least, pair))


def _write_zip(folder: Path, clips: list[Path]) -> Path:
    with zipfile.ZipFile(folder / "videos.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for clip in clips:
            archive.write(clip, clip.name)
    return folder / "videos.zip"


def _write_tar(folder: Path, clips: list[Path]) -> Path:
    """In another order than the table's, as published archives are."""
    with tarfile.open(folder / "videos.tar.gz", "w:gz", compresslevel=6, dereference=True) as archive:
        for clip in reversed(clips):
            archive.add(clip, clip.name)
    return folder / "videos.tar.gz"


def _write_parquet(folder: Path, clips: list[Path]) -> Path:
    rows = [
        {"video": {"bytes": clip.read_bytes(), "path": clip.name}, "caption": "a caption"} for clip in clips
    ]
    pq.write_table(pa.Table.from_pylist(rows), folder / "videos.parquet", row_group_size=_ROWS_IN_A_GROUP)
    return folder / "videos.parquet"


def _unpack(program: str, flags: str, container: Path, folder: Path) -> None:
    commands.execute(program, flags, container, "-d" if program == "unzip" else "-C", folder)


def _unpack_parquet(container: Path, folder: Path) -> None:
    commands.execute(sys.executable, "-c", _UNPACK_PARQUET, container, folder)


def _unpack_and_build(unpack: Callable[[Path, Path], None], container: Path, table: Path) -> Timing:
    (folder := table.parent.with_name("unpacked")).mkdir()
    started = time.perf_counter()
    unpack(container, folder)
    unpacking = time.perf_counter() - started
    built = commands.build(Path(shutil.copy(table, folder)))
    shutil.rmtree(folder)
    return built._replace(seconds=built.seconds + unpacking)
