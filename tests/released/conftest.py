"""The folders that releases wrote, moved to where a test can use them."""

import hashlib
import json
import shutil
import tarfile
import tempfile
import zlib
from pathlib import Path

import pytest

from tests.released.usage import MADE_IN


def unpacked(name, tmp_path_factory):
    folder = tmp_path_factory.mktemp(name)
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The files just as the first release left them. Tests only read these."""
    return unpacked("format-1", tmp_path_factory)


@pytest.fixture
def recorded(released):
    return json.loads((released / "recorded.json").read_text())


@pytest.fixture
def home(released, tmp_path, monkeypatch):
    """A copy of the release's inputs and of its temporary folder.

    The locks that the killed builds left there show at once that their claims are stale. Without them the
    claims would seem to be another machine's, which are watched for 45 seconds.
    """
    for name in ("media", "archives", "late", "tokenizer", "temporary", "later"):
        if (released / name).exists():
            shutil.copytree(released / name, tmp_path / name)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return tmp_path


@pytest.fixture
def copy(released, home):
    """Gives a released dataset as it would be had the release built it in `home`."""

    def copy(name):
        out = Path(shutil.copytree(released / name, home / name))
        for run in out.glob("plan/*.json"):
            _move_run(run, home)
        for file in out.glob("receipts/*.json"):
            receipt = json.loads(_moved(file.read_bytes(), home))
            del receipt["sha256"]
            file.write_text(json.dumps(receipt | {"sha256": _sha256(json.dumps(receipt).encode())}))
        return out

    return copy


def _sha256(data):
    return hashlib.sha256(data).hexdigest()


def _moved(data, home):
    return data.replace(bytes(MADE_IN), json.dumps(str(home))[1:-1].encode())


def _move_run(file, home):
    run = json.loads(_moved(file.read_bytes(), home))
    tasks, failures, rows = (file.with_suffix(suffix) for suffix in (".tasks", ".failures", ".rows"))
    if not tasks.exists():  # a selection's
        file.write_text(json.dumps(run))
        return
    failures.write_bytes(zlib.compress(_moved(zlib.decompress(failures.read_bytes()), home)))
    old, new, identities = tasks.read_bytes(), b"", rows.read_bytes()
    for block in run["blocks"]:
        text = zlib.decompress(old[block[0] : block[0] + block[1]])
        packed = zlib.compress(_moved(text, home))
        block[:2] = len(new), len(packed)
        new += packed
        # The identity of a row from a tar is a digest that covers the tar's path.
        for tar, member, samples in json.loads(text):
            for sample in samples if member and "/archives/" in tar else ():
                before = _identity(tar, sample)
                assert before in identities
                identities = identities.replace(
                    before, _identity(tar.replace(str(MADE_IN), str(home)), sample)
                )
    tasks.write_bytes(new)
    rows.write_bytes(identities)
    file.write_text(json.dumps(run | {"rows_sha256": _sha256(identities)}))


def _identity(tar, sample):
    source, start, end, _, (caption,), *_ = sample
    return hashlib.blake2b(ascii((source, tar, start, end, caption)).encode(), digest_size=8).digest()[::-1]
