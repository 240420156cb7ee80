"""Commits that are cut short at any write, again and again."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prep import PrepError, Recipe, UsageError
from prep.dataset.commit import commit, journal
from prep.dataset.info import Counts, DatasetInfo
from prep.dataset.lock import locked
from prep.dataset.reader import Selection
from prep.dataset.verify import verify_dataset
from prep.errors import Reason
from prep.manifest.rows import Rejection
from prep.media.store import Draft, Store
from prep.progress import Progress
from prep.values import Part
from tests.servers import wait_for


class Killed(BaseException):
    pass


def publish(lock, version):
    """Each file changes at its own pace, and the count of rows says which version it is."""
    info = DatasetInfo(
        recipe=Recipe(frames=1), decoder="", device="", versions={}, counts=Counts(rows=version), shards=[]
    )
    rejections = [Rejection(row, "a", None, None, Reason.MISSING, "b") for row in range(version)]
    commit(
        lock, info, {"config.json": b"%d" % (version // 2), "bpe.model": b"%d" % (version // 3)}, rejections
    )


def writing(out, job="test", part=None):
    return locked(Store(out), job, Progress(False), part)


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 5)), min_size=1, max_size=4))
def test_a_dataset_is_always_one_of_its_versions_and_verifies(attempts):
    real = Draft.commit
    with tempfile.TemporaryDirectory() as out, writing(out) as lock, pytest.MonkeyPatch.context() as patch:
        publish(lock, published := 0)
        for version, writes in attempts:
            allowed = iter(range(writes))

            def until_killed(draft, allowed=allowed):
                if next(allowed, None) is None:
                    raise Killed
                real(draft)

            patch.setattr(Draft, "commit", until_killed)
            with suppress(Killed):
                publish(lock, version)
                published = version
            reader = Selection(out)
            assert (reader.info.counts.rows, list(verify_dataset(reader))) == (published, [])
        patch.undo()
        publish(lock, 9)
        assert (Path(out, "config.json").read_text(), journal(lock.store)) == ("4", {})
        assert list(verify_dataset(Selection(out))) == []


def test_a_file_reaches_the_disk_before_it_gets_its_name(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(
        os, "fsync", lambda file: seen.append((os.fstat(file).st_size, (tmp_path / "a").exists()))
    )
    Store(tmp_path).write("a", b"whole")
    assert seen == [(5, False)]


def test_a_writer_whose_lock_was_taken_over_publishes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("prep.dataset.lock._BEAT", 0.01)
    with writing(tmp_path) as lock:
        wait_for(
            lambda: [claim.unlink() for claim in tmp_path.glob("plan/claims/*[0-9a-f]")] == [] and lock._lost
        )
        with pytest.raises(PrepError, match=r"took .* over"):
            publish(lock, 1)
    assert not list(tmp_path.glob("*.json*"))


@pytest.mark.parametrize(
    ("job", "part", "refused"),
    [
        ("score", Part(1, 2), False),
        ("score", Part(0, 2), True),
        ("score", Part(1, 3), True),
        ("embed", Part(1, 2), True),
    ],
)
def test_only_the_other_parts_of_the_same_job_share_the_lock(tmp_path, job, part, refused):
    with writing(tmp_path, "score", Part(0, 2)):
        try:
            with writing(tmp_path, job, part):
                assert not refused
        except UsageError as error:
            assert (refused, "another score is running" in str(error)) == (True, True)
