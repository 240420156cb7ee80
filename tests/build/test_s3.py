import json
import sys
from pathlib import Path

import fsspec
import pytest
import torch

from prep import Loader, Processor, build_dataset, stream
from tests.built import SMALL, SMALL_FLAGS, reasons, samples
from tests.commands import prep
from tests.servers import free_ports, running, wait_for


def server_command(folder, port, ports):
    weed = Path(sys.prefix, "seaweedfs/bin/weed")
    if not weed.exists():
        return [Path(sys.prefix, "bin/moto_server"), "-H", "127.0.0.1", "-p", port]
    user = {
        "name": "test",
        "credentials": [{"accessKey": "key", "secretKey": "secret"}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    names = ["s3.port.grpc"] + [
        f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
    ]
    return [
        *(weed, "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-s3.port={port}", f"-dir={folder}"),
        *(f"-s3.config={folder}/s3.json", "-master.volumeSizeLimitMB=64", "-volume.max=100"),
        *("-master.telemetry=false", "-s3.port.iceberg=0"),
        *(f"-{name}={number}" for name, number in zip(names, ports, strict=True)),
    ]


@pytest.fixture(scope="module")
def s3(tmp_path_factory, videos, manifest):
    """A file system whose bucket `data` has the videos and their manifest under `in`."""
    folder, (port, *ports) = tmp_path_factory.mktemp("s3"), free_ports(8)
    environment = {"ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "secret", "EC2_METADATA_DISABLED": "true"}
    environment |= {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "DEFAULT_REGION": "us-east-1"}
    with pytest.MonkeyPatch.context() as patch, running(server_command(folder, port, ports), cwd=folder):
        for name, value in environment.items():
            patch.setenv(f"AWS_{name}", value)
        fs = fsspec.filesystem("s3", use_listings_cache=False)

        def is_ready():
            try:
                fs.makedirs("data", exist_ok=True)
                fs.pipe("data/ready", b"yes")
            except Exception:  # noqa: BLE001  a server that is starting fails in many ways
                return False
            return True

        wait_for(is_ready, 120, 0.5)
        fs.pipe({f"data/in/{file.name}": file.read_bytes() for file in [manifest, *videos.glob("*.mp4")]})
        yield fs


@pytest.fixture(scope="module")
def remote(s3):
    build_dataset("s3://data/in/spans.csv", "s3://data/out", shard_size=4, **SMALL)
    return "s3://data/out"


def test_from_a_bucket_to_a_bucket_gives_the_shards_of_a_local_build(s3, remote, unbroken, tmp_path):
    s3.get(f"{remote}/", str(tmp_path), recursive=True)
    assert samples(tmp_path) == samples(unbroken)
    assert reasons(tmp_path) == reasons(unbroken)


def test_training_reads_from_the_bucket(remote, unbroken):
    loaders = (Loader(out, batch_size=6, num_workers=2) for out in (remote, unbroken))
    for there, here in zip(*loaders, strict=True):
        assert there["keys"] == here["keys"]
        assert torch.equal(there["pixel_values"], here["pixel_values"])
    assert sum(1 for _ in stream(remote)) == 36
    there, here = (Processor.from_pretrained(out)(text=["a dog"])["input_ids"] for out in (remote, unbroken))
    assert torch.equal(there, here)


def test_a_shard_without_a_receipt_or_with_damage_is_built_again(s3, remote, unbroken):
    s3.rm(f"{remote}/receipts/000001.json")
    s3.pipe(f"{remote}/shards/000002.tar", bytes(s3.size(f"{remote}/shards/000002.tar")))
    assert "000002.tar is damaged" in prep("verify", remote, status=1)
    assert "Built 8 clips" in prep("build", "s3://data/in/spans.csv", remote, *SMALL_FLAGS, "--shard-size", 4)
    assert s3.cat(f"{remote}/shards/000002.tar") == (unbroken / "shards/000002.tar").read_bytes()


def test_a_folder_in_a_bucket_is_a_source(s3, tmp_path):
    s3.pipe({"data/folder/a.mp4": s3.cat("data/in/1.mp4"), "data/folder/a.txt": b"one"})
    build_dataset("s3://data/folder", tmp_path, **SMALL)
    assert [sample["captions"] for sample in samples(tmp_path)] == [["one"]]


def test_a_missing_bucket_gives_one_line(s3, tmp_path):
    printed = prep("build", "s3://absent/spans.csv", tmp_path, status=2)
    assert (printed.count("\n"), "s3://absent/spans.csv" in printed) == (1, True)
