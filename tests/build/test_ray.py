import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from prep import build_dataset
from tests.built import SMALL_FLAGS, snapshot, write_manifest
from tests.commands import command, prep
from tests.servers import free_ports, running, wait_for

ENVIRONMENT = os.environ | {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray swaps 127.0.0.1 for the machine's own address
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_initial_delay_ms": "1000",
}


@contextmanager
def node(folder, *flags):
    log = Path(tempfile.mkstemp(dir=folder)[1])
    start = [Path(sys.prefix, "bin/ray"), "start", "--block", "--node-ip-address=127.0.0.1", "--num-cpus=1"]
    start += ["--disable-usage-stats", "--object-store-memory=100000000", *flags]
    with (
        log.open("w") as file,
        running(start, env=ENVIRONMENT | {"PYTHONUNBUFFERED": "1"}, stdout=file, stderr=file) as process,
    ):
        wait_for(lambda: "Ray runtime started" in log.read_text(), 120)
        yield process


def test_a_cluster_that_loses_a_node_gives_the_local_bytes(videos, tmp_path):
    rows = [(videos / f"{n % 12}.mp4", "a", n / 1000, 2) for n in range(720)] + [("absent.mp4", "b")]
    source, out, [port] = write_manifest(tmp_path / "m.csv", rows), tmp_path / "ray", free_ports(1)
    address = f"127.0.0.1:{port}"
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short,  # Ray's socket paths have a limit
        node(short, "--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={short}"),
        node(short, f"--address={address}") as worker,
        running(
            command("build", source, out, "--shard-size", 20, "--engine", "ray", "--address", address),
            env=ENVIRONMENT,
            stderr=subprocess.PIPE,
        ) as build,
    ):
        wait_for(lambda: len(list(out.glob("receipts/*.json"))) >= 9 or build.poll() is not None, 120)
        assert not (out / "dataset.json").exists()
        os.killpg(worker.pid, signal.SIGKILL)
        assert build.wait(180) == 0, build.stderr.read()
    build_dataset(source, tmp_path / "local", shard_size=20)
    assert snapshot(out) == snapshot(tmp_path / "local")


def test_without_an_address_a_cluster_is_started(manifest, unbroken, tmp_path):
    prep("build", manifest, tmp_path, *SMALL_FLAGS, "--shard-size", 4, "--engine", "ray", env=ENVIRONMENT)
    assert snapshot(tmp_path) == snapshot(unbroken)
