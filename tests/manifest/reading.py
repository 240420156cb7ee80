import tarfile
from io import BytesIO

from prep.manifest.open import open_manifest
from prep.manifest.options import ManifestOptions
from prep.manifest.rows import Record, Rejection


def manifest(source, **options):
    return open_manifest(source, ManifestOptions(**options))


def read(source, *, locate=True, **options):
    """A record as (source, caption, start, end), a rejection as its reason, and an unselected row as None."""

    def brief(row):
        if isinstance(row, Record):
            return row.source, row.caption, row.start, row.end
        return row.reason if isinstance(row, Rejection) else None

    rows = list(manifest(source, **options).rows(locate=locate))
    assert [row.row for row in rows] == list(range(len(rows)))
    return list(map(brief, rows))


def put(folder, files):
    """Write texts or bytes by their names, and give the first path."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / next(iter(files))


def put_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            data = content.encode() if isinstance(content, str) else content
            (info := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(info, BytesIO(data))
    return path
