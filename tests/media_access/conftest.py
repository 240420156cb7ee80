import time
from types import SimpleNamespace

import pytest

from prep import build_dataset
from prep.media.remote import http, transfer
from tests.built import write_manifest
from tests.hub import running_hub
from tests.media import write_video
from tests.media_access.readers import RECIPE


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The pauses between attempts, which are noted and not waited for."""
    asked = []
    monkeypatch.setattr(transfer, "time", SimpleNamespace(sleep=asked.append))
    clock = SimpleNamespace(time=time.time, monotonic=lambda: time.monotonic() + sum(asked))
    monkeypatch.setattr(http, "time", clock)
    monkeypatch.setattr("prep.media.locations._made", {})  # they remember proxies, and each host's pause
    return asked


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """A folder with eight videos, a caption beside each, and `clips.csv`."""
    folder = tmp_path_factory.mktemp("clips")
    for number in range(8):
        (folder / f"videos/{number}").mkdir(parents=True)
        write_video(folder / f"videos/{number}/a b#{number}.mp4", first=100 * number)
        (folder / f"videos/{number}/a b#{number}.txt").write_text(f"clip {number}")
    write_manifest(folder / "clips.csv", [(f"videos/{n}/a b#{n}.mp4", f"clip {n}") for n in range(8)])
    return folder


@pytest.fixture(scope="session")
def local(clips, tmp_path_factory):
    """`clips.csv` in four shards, whose samples outweigh the rest of the dataset."""
    out = tmp_path_factory.mktemp("local")
    build_dataset(clips / "clips.csv", out, **RECIPE)
    return out


@pytest.fixture
def hub():
    with running_hub() as running:
        yield running
