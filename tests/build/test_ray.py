import os
import subprocess
import sys

from prep import build_dataset
from tests.built import SMALL, SMALL_FLAGS, numbers, samples, snapshot, write_manifest
from tests.commands import command, prep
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
from prep.engines.ray import without_api_server
cluster, small = Cluster(), {"node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
small["resources"] = {"TPU": 0}
with without_api_server():
    cluster.add_node(num_cpus=0, **small)
worker = cluster.add_node(num_cpus=2, **small)
print(cluster.address, flush=True)
input()
cluster.remove_node(worker, allow_graceful=False)
cluster.add_node(num_cpus=2, **small)
input()
"""


def build_containers(videos, folder, address):
    """One build has a member of every kind of container, because each connection to Ray takes seconds."""
    clips = [(videos / f"{n}.mp4").read_bytes() for n in range(5)]
    cells = [{"video": {"bytes": None, "path": f"{n}.mp4"}, "caption": "a"} for n in range(4)]
    files = {
        "train-0.parquet": parquet(cells),
        "train-1.parquet": parquet([{"video": {"bytes": clips[4], "path": "4.mp4"}, "caption": "a"}]),
        "v.zip": zipped({"0.mp4": clips[0]}),
        "v.tar.gz": tarred({"1.mp4": clips[1]}),
        "v.tar": tarred({"2.mp4": clips[2]}, "w"),
    }
    put(source := folder / "packed", files | in_pieces(zipped({"3.mp4": clips[3]}), ["v_partaa", "v_partab"]))
    prep(
        "build",
        source,
        source / "ray",
        *SMALL_FLAGS,
        "--engine",
        "ray",
        "--address",
        address,
        env=ENVIRONMENT,
    )
    assert [numbers(sample)[0] // 100 for sample in samples(source / "ray")] == list(range(5))
    build_dataset(source, source / "local", **SMALL)
    assert snapshot(source / "ray") == snapshot(source / "local")


def test_a_cluster_that_loses_a_node_gives_the_local_bytes(videos, tmp_path):
    rows = [(videos / f"{n % 12}.mp4", "a", n / 1000, 2) for n in range(720)] + [("absent.mp4", "b")]
    source, out = write_manifest(tmp_path / "m.csv", rows), tmp_path / "ray"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with running([sys.executable, "-c", CLUSTER], env=ENVIRONMENT, **pipes) as cluster:
        address = cluster.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        arguments = command("build", source, out, "--shard-size", 20, "--engine", "ray", "--address", address)
        with running(arguments, env=ENVIRONMENT, stderr=subprocess.PIPE) as build:
            wait_for(lambda: any(out.glob("receipts/*.json")) or build.poll() is not None, 120)
            print(file=cluster.stdin, flush=True)
            assert not (out / "dataset.json").exists()
            assert build.wait(180) == 0, build.stderr.read()
        build_containers(videos, tmp_path, address)
    build_dataset(source, tmp_path / "local", shard_size=20)
    assert snapshot(out) == snapshot(tmp_path / "local")


def test_without_an_address_a_cluster_is_started(manifest, unbroken, tmp_path):
    prep("build", manifest, tmp_path, *SMALL_FLAGS, "--shard-size", 4, "--engine", "ray", env=ENVIRONMENT)
    assert snapshot(tmp_path) == snapshot(unbroken)
