"""The driver's memory with a million members in a zip, in a tar.gz and in Parquet."""

import gzip
import shutil
import tarfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import commands
from benchmarks.harness import Bench

_MEMBERS = 1_000_000


def run(bench: Bench) -> None:
    """Every row is planned. No member is media, so a budget of no rejections ends each build there."""
    names = [f"videos/{n // 1000:04d}/{n}.mp4" for n in range(_MEMBERS)]
    for shape, write in {"zip": _write_zip, "tar.gz": _write_tar, "Parquet": _write_parquet}.items():
        (folder := bench.scratch / shape).mkdir()
        source = write(folder, names)
        # All members of a tar.gz are tried before the first counts, which is quicker with a refusal.
        limit = ("--max-download", 1e-12) if shape == "tar.gz" else ()
        done = commands.prep("build", source, folder / "out", "--max-rejected", 0, *limit, status=1)
        bench.note(
            f"{_MEMBERS:,} members of {shape} (target 500 MB)",
            f"driver {done.own_mb:.0f} MB, {done.seconds:.0f} s",
        )
        shutil.rmtree(folder)


def _write_table(folder: Path, names: list[str]) -> Path:
    return commands.write_manifest(folder / "m.csv", ((name, "a dog runs in a park") for name in names))


def _write_zip(folder: Path, names: list[str]) -> Path:
    with zipfile.ZipFile(folder / "videos.zip", "w") as archive:
        for name in names:
            archive.writestr(name, b"?")
    return _write_table(folder, names)


def _write_tar(folder: Path, names: list[str]) -> Path:
    with gzip.open(folder / "videos.tar.gz", "wb", compresslevel=1) as file:
        for name in names:
            (member := tarfile.TarInfo(name)).size = 1
            file.write(member.tobuf() + bytes(tarfile.BLOCKSIZE))
        file.write(bytes(2 * tarfile.BLOCKSIZE))
    return _write_table(folder, names)


def _write_parquet(folder: Path, names: list[str]) -> Path:
    cells = pa.StructArray.from_arrays([[b"?"] * len(names), names], ["bytes", "path"])
    table = pa.table({"video": cells, "caption": ["a dog runs in a park"] * len(names)})
    pq.write_table(table, folder / "videos.parquet", row_group_size=1000)
    return folder / "videos.parquet"
