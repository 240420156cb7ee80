"""Files in the containers that datasets are published in, written with the standard library and Arrow."""

import io
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq

SHAPES = ("zip", "zip in pieces", "tar.gz", "tar", "parquet")


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(data := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def tarred(files, mode="w:gz"):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode=mode) as archive:
        for name, content in files.items():
            content = content.encode() if isinstance(content, str) else content
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return data.getvalue()


def parquet(rows, **options):
    pq.write_table(
        rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), data := io.BytesIO(), **options
    )
    return data.getvalue()


def in_pieces(data, names):
    size = -(-len(data) // len(names))
    return {name: data[at * size : (at + 1) * size] for at, name in enumerate(names)}


def packed(shape, clips):
    """A dataset's files, with the caption `clip NAME` for each clip. No archive has the table's order."""
    table = {"m.csv": "".join(["video,caption\n", *(f"{name},clip {name}\n" for name in clips)]).encode()}
    members = [(f"video/{name}", data) for name, data in reversed(clips.items())]
    halves = dict(enumerate([dict(members[::2]), dict(members[1::2])]))
    if shape == "loose":
        return table | clips
    if shape == "zip":
        return table | {"v0.zip": zipped(halves[0]), "v1.zip": zipped(halves[1], zipfile.ZIP_STORED)}
    if shape == "zip in pieces":
        return table | in_pieces(zipped(dict(members)), ["v_partaa", "v_partab", "v_partac"])
    if shape in ("tar", "tar.gz"):
        return table | {f"v{n}.{shape}": tarred(half, f"w:{shape[4:]}") for n, half in halves.items()}
    rows = [
        {"video": {"bytes": data, "path": name}, "caption": f"clip {name}"} for name, data in clips.items()
    ]
    shards = enumerate([rows[: len(rows) // 2], rows[len(rows) // 2 :]])
    return {f"data/train-0000{n}-of-00002.parquet": parquet(part, row_group_size=2) for n, part in shards}
