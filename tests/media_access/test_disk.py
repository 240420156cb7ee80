import errno
import os
import resource
import signal
import tempfile
from contextlib import contextmanager

import pytest

from prep import build_dataset
from prep.errors import PrepError
from prep.media.store import Store
from tests.built import write_manifest


@contextmanager
def small_disk(size=100):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("size", [200, 200_000], ids=["on flushing", "on writing"])
def test_a_full_disk_names_the_file_or_the_temporary_folder(size, tmp_path):
    for root, named in [(tmp_path, str(tmp_path / "a")), ("memory://full", tempfile.gettempdir())]:
        with pytest.raises(OSError, match="too large") as raised, small_disk():
            Store(root).write("a", bytes(size))
        assert raised.value.filename == named
    assert list(tmp_path.iterdir()) == []


def test_a_failed_sync_names_the_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=f"No space left on device: '{tmp_path}/a'"):
        Store(tmp_path).write("a", b"1")


def test_a_build_names_the_temporary_folder_when_its_rows_fill_it(tmp_path):
    source = write_manifest(tmp_path / "m.csv", [(f"{n}.mp4", "a caption " * 100) for n in range(200)])
    with (
        pytest.raises(PrepError, match=f"cannot use {tempfile.gettempdir()}: File too large"),
        small_disk(100_000),
    ):
        build_dataset(source, tmp_path / "out")
