import io
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import redirect_stderr
from multiprocessing import get_context
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from prep import PrepError, build_dataset
from prep.builder.assemble import Assembler
from prep.engines.open import open_ray
from tests.built import SMALL, SMALL_FLAGS, numbers, reasons, samples, snapshot, write_manifest
from tests.commands import prep
from tests.manifest.reading import put
from tests.packing import in_pieces, parquet, tarred, zipped
from tests.servers import running, wait_for

ENVIRONMENT = os.environ | {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray swaps 127.0.0.1 for the machine's own address
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_initial_delay_ms": "1000",
}
# Only the worker node has CPUs at first, so the task that is running when it dies is certain to be lost.
CLUSTER = """
from ray.cluster_utils import Cluster
from prep.engines.ray import kept_to_this_machine
cluster, small = Cluster(), {"node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
small["resources"] = {"TPU": 0}
with kept_to_this_machine():
    cluster.add_node(num_cpus=0, **small)
worker = cluster.add_node(num_cpus=2, **small)
print(cluster.address, flush=True)
input()
cluster.remove_node(worker, allow_graceful=False)
cluster.add_node(num_cpus=2, **small)
input()
"""
ON_NODES, THROUGH_DRIVER = "nodes write whole shards", "Every sample passes through this machine"


def test_without_an_address_a_cluster_is_started(manifest, unbroken, tmp_path):
    flags = "--shard-size", 4, "--engine", "ray", "--workers", 1
    printed = prep("build", manifest, tmp_path, *SMALL_FLAGS, *flags, env=ENVIRONMENT)
    assert ON_NODES in printed
    assert THROUGH_DRIVER not in printed
    assert snapshot(tmp_path) == snapshot(unbroken)


def connect(address):
    open_ray(address).slots(0)
    return os.getpid()


def build(*requests):
    """In the driver: builds that run at once, what they print, and how many samples passed through it."""

    def one(request):
        source, out, flags = request
        return build_dataset(source, out, engine="ray", progress=True, **flags)

    with (
        redirect_stderr(io.StringIO()) as printed,
        patch.object(Assembler, "add", autospec=True, side_effect=Assembler.add) as add,
        ThreadPoolExecutor() as threads,
    ):
        others = threads.map(one, requests[1:])
        return [one(requests[0]), *others], printed.getvalue(), add.call_count


@pytest.fixture(scope="module")
def cluster():
    """One process drives all the builds, because each connection to Ray takes seconds."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        running([sys.executable, "-c", CLUSTER], env=ENVIRONMENT, **pipes) as nodes,
        ProcessPoolExecutor(1, get_context("spawn")) as driver,
    ):
        address = nodes.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        with patch.dict(os.environ, ENVIRONMENT):
            pid = driver.submit(connect, address).result(120)
        try:
            yield SimpleNamespace(
                start=lambda *requests: driver.submit(build, *requests),
                build=lambda source, out, **flags: driver.submit(build, (source, out, flags)).result(120),
                interrupt=lambda: os.kill(pid, signal.SIGINT),
                replace_node=lambda: print(file=nodes.stdin, flush=True),
            )
        finally:
            os.kill(pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def long(videos, tmp_path_factory):
    """A manifest that takes seconds, with a bad row in its first shard, and its local build."""
    rows = [("absent.mp4", "b")] + [(videos / f"{n % 12}.mp4", "a", n / 1000, 2) for n in range(479)]
    source = write_manifest(tmp_path_factory.mktemp("long") / "m.csv", rows)
    return source, build_dataset(source, source.parent / "local", shard_size=20, **SMALL).dataset


def test_a_build_that_is_stopped_leaves_no_draft_and_carries_on(cluster, long, tmp_path):
    source, local = long
    flags = SMALL | {"shard_size": 20}
    with pytest.raises(PrepError, match="--max-rejected 0 is passed"):
        cluster.build(source, tmp_path, max_rejected=0, workers=1, **flags)
    assert reasons(tmp_path) == {0: "missing"}
    assert [file.name for file in tmp_path.glob("shards/*")] == ["000000.tar"]

    interrupted = cluster.start((source, tmp_path, flags | {"workers": 1}))
    wait_for(lambda: any(tmp_path.glob("shards/*.partial")), pause=0.002)
    cluster.interrupt()
    assert isinstance(interrupted.exception(60), KeyboardInterrupt)
    assert not any(tmp_path.rglob("*.partial"))
    assert cluster.build(source, tmp_path, **flags)[0][0].dataset == local


def test_a_lost_node_costs_nothing_on_either_route(cluster, long, tmp_path):
    source, local = long
    flags, outs = SMALL | {"shard_size": 20, "workers": 1}, (tmp_path / "nodes", tmp_path / "driver")
    builds = cluster.start((source, outs[0], flags), (source, outs[1], flags | {"download": True}))
    wait_for(lambda: all(any(out.glob("receipts/*.json")) for out in outs) or builds.done(), 120)
    cluster.replace_node()
    assert not any((out / "dataset.json").exists() for out in outs)
    (outs[0] / "shards/000023.tar.0123abcd.partial").write_bytes(b"as a dead node leaves it")
    results, printed, passed = builds.result(180)
    assert (printed.count(ON_NODES), printed.count(THROUGH_DRIVER), passed) == (1, 1, 480)
    assert [(result.built, result.dataset) for result in results] == [(479, local)] * 2
    assert snapshot(outs[0]) == snapshot(outs[1]) == snapshot(source.parent / "local")


def test_nodes_write_a_part_and_leave_repairs_to_the_driver(cluster, manifest, unbroken, tmp_path):
    flags = SMALL | {"shard_size": 4}
    (first,), _, passed = cluster.build(manifest, tmp_path, part="0/2", **flags)
    assert (first.dataset, first.built, passed) == (None, 20, 0)
    assert len(list(tmp_path.glob("shards/*"))) == 5
    os.truncate(tmp_path / "shards/000001.tar", 1000)
    (second,), printed, passed = cluster.build(manifest, tmp_path, **flags)
    assert (second.built, passed) == (20, 4)
    assert printed.index(ON_NODES) < printed.index(THROUGH_DRIVER)
    assert snapshot(tmp_path) == snapshot(unbroken)


def test_the_driver_writes_where_the_nodes_cannot_see(cluster, manifest, unbroken):
    (result,), printed, passed = cluster.build(manifest, "memory://out", shard_size=4, **SMALL)
    assert ("does not see memory://" in printed, passed) == (True, 37)
    assert result.dataset.model_dump(mode="json") == json.loads((unbroken / "dataset.json").read_text())


def test_media_in_every_kind_of_container(cluster, videos, tmp_path):
    clips = [(videos / f"{n}.mp4").read_bytes() for n in range(5)]
    cells = [{"video": {"bytes": None, "path": f"{n}.mp4"}, "caption": "a"} for n in range(4)]
    files = {
        "train-0.parquet": parquet(cells),
        "train-1.parquet": parquet([{"video": {"bytes": clips[4], "path": "4.mp4"}, "caption": "a"}]),
        "v.zip": zipped({"0.mp4": clips[0]}),
        "v.tar.gz": tarred({"1.mp4": clips[1]}),
        "v.tar": tarred({"2.mp4": clips[2]}, "w"),
    }
    put(source := tmp_path / "in", files | in_pieces(zipped({"3.mp4": clips[3]}), ["v_partaa", "v_partab"]))
    given = [{"video": clip, "caption": "a"} for clip in clips]
    for rows in (source, given):
        _, printed, passed = cluster.build(rows, tmp_path / "ray", shard_size=1, **SMALL)
        assert (ON_NODES in printed, passed) == (False, 5)
        assert [numbers(sample)[0] // 100 for sample in samples(tmp_path / "ray")] == list(range(5))
        build_dataset(rows, tmp_path / "local", shard_size=1, **SMALL)
        assert snapshot(tmp_path / "ray") == snapshot(tmp_path / "local")
        for name in ("ray", "local"):
            shutil.rmtree(tmp_path / name)
