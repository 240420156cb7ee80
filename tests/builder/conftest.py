import json
import sys
from pathlib import Path

import fsspec
import pytest
from fsspec.asyn import sync

from prep import build_dataset
from prep.media.locations import filesystem
from tests.built import SMALL, write_manifest
from tests.media import write_video
from tests.servers import free_ports, running, wait_for


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    """Twelve videos of two seconds. The frames of N.mp4 show 100 * N and up."""
    folder = tmp_path_factory.mktemp("videos")
    for number in range(12):
        write_video(folder / f"{number}.mp4", first=100 * number)
    return folder


@pytest.fixture(scope="session")
def manifest(videos):
    """Three spans of each video, far apart in the file, a second caption, and two bad rows."""
    spans = [(0, 1), (1, 2), (0.5, 1.5)]
    rows = [(f"{n}.mp4", f"video {n} from {span[0]}", *span) for span in spans for n in range(12)]
    rows += [("absent.mp4", "not there"), ("3.mp4", "another caption", 0, 1), ("4.mp4", "")]
    return write_manifest(videos / "spans.csv", rows)


@pytest.fixture(scope="session")
def unbroken(manifest, tmp_path_factory):
    """`manifest`, built by one worker in one go."""
    out = tmp_path_factory.mktemp("unbroken")
    build_dataset(manifest, out, shard_size=4, workers=1, **SMALL)
    return out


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


@pytest.fixture(scope="session")
def s3(tmp_path_factory, videos, manifest):
    """A file system whose bucket `data` has the videos and their manifest under `in`.

    There is one server, because fsspec keeps the first address that a process has used.
    """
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
                # SeaweedFS takes one write, and then fails others until it has warmed up.
                for file in [manifest, *videos.glob("*.mp4")]:
                    fs.pipe(f"data/in/{file.name}", file.read_bytes())
            except Exception:  # noqa: BLE001  a server that is starting fails in many ways
                return False
            return True

        wait_for(is_ready, 120, 0.1)
        yield fs


@pytest.fixture
def calls(s3, monkeypatch):
    """Each call that prep makes to S3 from this process: its name, its key and the bytes that it got."""
    fs, made = filesystem("s3://data")[0], []
    call = type(fs)._call_s3

    async def noting(self, method, *args, **options):
        found = await call(self, method, *args, **options)
        made.append((method, options.get("Key"), found["ContentLength"] if method == "get_object" else 0))
        return found

    monkeypatch.setattr(type(fs), "_call_s3", noting)
    monkeypatch.setattr(fs, "call_s3", lambda *args, **options: sync(fs.loop, noting, fs, *args, **options))
    return made
