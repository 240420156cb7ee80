import os
import random
import resource
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest

from prep import DatasetError, Loader, PrepError, UsageError, build_dataset
from prep.builder import pipeline
from prep.bundled import bundled
from tests.built import SMALL, SMALL_FLAGS, accounted_rows, reasons, samples, snapshot, write_manifest
from tests.commands import command, prep, prep_here
from tests.media import write_video
from tests.servers import http_server, running, wait_for

FLAGS = (*SMALL_FLAGS, "--shard-size", 4)


def count_files(out):
    return sum(len(files) for _, _, files in os.walk(out))


def processes_marked(mark):
    """Live processes that have inherited this text in their environment."""
    found = []
    for file in Path("/proc").glob("[0-9]*/environ"):
        try:
            if mark.encode() in file.read_bytes():
                found.append(int(file.parent.name))
        except OSError:
            continue
    return found


@pytest.mark.parametrize("seed", range(2))
def test_five_kills_change_no_byte(manifest, unbroken, tmp_path, seed):
    """Kills are timed by the count of files, so that on any machine they fall from planning to publishing."""
    rng, total, kills = random.Random(seed), count_files(unbroken), 0
    environment = os.environ | {"MARK": str(tmp_path)}
    while kills < 5:
        out = tmp_path / f"after{kills}"
        for files in sorted(rng.choices(range(1, total + 1), k=5 - kills)):
            arguments = command("build", manifest, out, *FLAGS, "--workers", rng.randint(1, 3))
            with running(arguments, env=environment) as build:
                wait_for(lambda: count_files(out) >= files or build.poll() is not None, pause=0.0005)  # noqa: B023
                time.sleep(rng.uniform(0, 0.004))
                build.kill()
            assert build.returncode in (0, -signal.SIGKILL)
            kills += build.returncode != 0
        build_dataset(manifest, out, shard_size=4, **SMALL)
        assert snapshot(out) == snapshot(unbroken)
    wait_for(lambda: not processes_marked(f"MARK={tmp_path}"))


def test_ctrl_c_exits_130_and_only_unfinished_shards_are_built_again(videos, tmp_path):
    out, interrupted = tmp_path / "out", threading.Event()

    def get(handler):
        """The last row's video is held back, so the build cannot end before its Ctrl-C."""
        interrupted.wait(120)
        handler.answer(200, (videos / "0.mp4").read_bytes())

    with http_server(get) as url:
        rows = [(videos / f"{n % 12}.mp4", "a", n / 1000, 2) for n in range(199)] + [(f"{url}/0.mp4", "b")]
        arguments = "build", write_manifest(tmp_path / "m.csv", rows), out, "--shard-size", 20, "--download"
        with running(
            command(*arguments), env=os.environ | {"MARK": str(out)}, stderr=subprocess.PIPE
        ) as build:
            wait_for((out / "receipts/000000.json").exists)
            build.send_signal(signal.SIGSTOP)
            assert "another build is running" in prep(*arguments, status=2)
            os.killpg(build.pid, signal.SIGINT)
            build.send_signal(signal.SIGCONT)
            assert (build.wait(60), build.stderr.read().count(b"\n")) == (130, 1)
        interrupted.set()
        wait_for(lambda: not processes_marked(f"MARK={out}"))
        with pytest.raises(DatasetError, match="not finished"):
            Loader(out, batch_size=1)
        done = {file: file.stat().st_mtime_ns for file in out.glob("receipts/*.json")}
        assert f"Built {200 - 20 * len(done)} clips" in prep(*arguments)
    assert done == {file: file.stat().st_mtime_ns for file in done}
    assert accounted_rows(out) == list(range(200))


@pytest.mark.parametrize("limit", [300, 20_000, 200_000])
def test_a_full_disk_loses_nothing(manifest, unbroken, tmp_path, limit):
    """The limits fail a write of the plan, of a shard and of the tokenizer."""

    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    assert "same command carries on" in prep("build", manifest, tmp_path, *FLAGS, status=1, preexec_fn=fill)
    build_dataset(manifest, tmp_path, shard_size=4, **SMALL)
    assert snapshot(tmp_path) == snapshot(unbroken)


def test_a_change_is_refused_by_name(manifest, unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "out")
    other = write_manifest(manifest.with_name("other.csv"), [("1.mp4", "one")])
    tokenizer = shutil.copytree(bundled("tokenizers") / "english", tmp_path / "tokenizer")
    counts, *lines = (tokenizer / "bpe.model").read_text().splitlines()
    characters, merges = map(int, counts.split())
    (tokenizer / "bpe.model").write_text("\n".join([f"{characters} {merges - 1}", *lines[:-2], lines[-1]]))
    for source, change, named in [
        (manifest, {"size": 32}, "size was 64, and is now 32"),
        (manifest, {"tokenizer": tokenizer}, "the tokenizer 'english' is now"),
        (manifest, {"decoder": "vali"}, "decoder was 'pyav'"),
        (manifest, {"limit": 3}, "limit was unset"),
        (other, {}, "the manifest .*spans.csv is now .*other.csv"),
    ]:
        with pytest.raises(UsageError, match=named):
            build_dataset(source, out, shard_size=4, **SMALL | change)
    assert build_dataset(manifest, out, shard_size=4, **SMALL).built == 0
    assert snapshot(out) == snapshot(unbroken)


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["shards/000003.tar", "indexes/000003.npy", "tables/000003.parquet"])
@pytest.mark.parametrize("harm", [flip_a_byte, os.remove])
def test_verify_names_the_damage_and_a_build_mends_just_that_shard(manifest, unbroken, tmp_path, name, harm):
    out = shutil.copytree(unbroken, tmp_path / "out")
    harm(out / name)
    assert name in prep_here("verify", out, status=1)
    assert build_dataset(manifest, out, shard_size=4, **SMALL).built == 4
    assert snapshot(out) == snapshot(unbroken)
    assert "intact" in prep_here("verify", out)


def test_retry_and_append_add_shards_and_keep_the_rejections_true(videos, tmp_path):
    (tmp_path / "text.mp4").write_text("no video")
    rows = [(videos / "0.mp4", "a"), ("late.mp4", "b"), ("text.mp4", "c"), ("never.mp4", "d")]
    source, out = write_manifest(tmp_path / "m.csv", rows), tmp_path / "out"
    build_dataset(source, out, **SMALL)
    first = (out / "shards/000000.tar").stat().st_mtime_ns
    shutil.copy(videos / "1.mp4", tmp_path / "late.mp4")
    assert build_dataset(source, out, **SMALL).built == 0
    assert build_dataset(source, out, retry_rejected=True, **SMALL).built == 1
    assert reasons(out) == {2: "not_media", 3: "missing"}

    write_manifest(source, [(videos / "2.mp4", "e"), *rows, ("text.mp4", "f")])
    assert build_dataset(source, out, append=True, **SMALL).built == 1
    more = write_manifest(tmp_path / "more.csv", [(videos / "3.mp4", "g")])
    assert [build_dataset(more, out, append=True, **SMALL).built for _ in range(2)] == [1, 0]
    assert {sample["rows"][0]: sample["captions"][0] for sample in samples(out)} == {
        0: "a",
        1: "b",
        4: "e",
        6: "g",
    }
    assert reasons(out) == {2: "not_media", 3: "missing", 5: "not_media"}
    assert (out / "shards/000000.tar").stat().st_mtime_ns == first

    before = snapshot(out)
    (out / "shards/000000.tar").unlink()
    build_dataset(more, out, **SMALL)
    assert snapshot(out)["shards/000000.tar"] == before["shards/000000.tar"]
    assert accounted_rows(out) == list(range(7))


def test_the_last_part_to_finish_publishes(manifest, unbroken, tmp_path):
    results = [build_dataset(manifest, tmp_path, part=f"{n}/3", shard_size=4, **SMALL) for n in (2, 0, 1)]
    assert [result.dataset is None for result in results] == [True, True, False]
    assert snapshot(tmp_path) == snapshot(unbroken)


def test_parts_that_start_together_build_one_dataset(manifest, unbroken, tmp_path):
    parts = [
        subprocess.Popen(command("build", manifest, tmp_path, *FLAGS, "--part", f"{n}/4"))
        for n in range(1, 5)
    ]
    assert [part.wait(120) for part in parts] == [0] * 4
    assert snapshot(tmp_path) == snapshot(unbroken)


def test_a_part_is_told_when_another_found_no_sample_and_removed_the_plan(tmp_path, monkeypatch):
    source, out = write_manifest(tmp_path / "m.csv", [("a.mp4", "a"), ("b.mp4", "b")]), tmp_path / "out"
    for name in ("a.mp4", "b.mp4"):
        (tmp_path / name).write_text("no video")
    build = pipeline.build_shards

    def overtaken(*arguments):
        built = build(*arguments)
        monkeypatch.undo()
        with pytest.raises(PrepError, match=r"no sample was written.*not_media"):
            build_dataset(source, out, part="1/2", shard_size=1, **SMALL)
        return built

    monkeypatch.setattr(pipeline, "build_shards", overtaken)
    with pytest.raises(PrepError, match=r"no sample was written: see .*rejected\.jsonl"):
        build_dataset(source, out, part="0/2", shard_size=1, **SMALL)
    assert reasons(out) == {0: "not_media", 1: "not_media"}
    write_video(tmp_path / "a.mp4")
    assert build_dataset(source, out, **SMALL).built == 1
