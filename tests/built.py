"""Built datasets, read with the standard library and Pillow, and the manifests that they come from."""

import csv
import hashlib
import json
import tarfile
from io import BytesIO

import numpy as np
from PIL import Image

from tests.media import read_number

SMALL = {"size": 64, "frames": 4}
SMALL_FLAGS = ("--size", 64, "--frames", 4)


def write_manifest(path, rows, header=("video", "caption", "start", "end")):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *([*row, "", ""][: len(header)] for row in rows)])
    return path


def put(folder, name, data):
    (folder / name).write_bytes(data)
    return folder / name


def samples(out):
    """Each sample's JSON, with its `key` and its `members`."""
    found = {}
    for shard in json.loads((out / "dataset.json").read_text())["shards"]:
        with tarfile.open(out / "shards" / shard["name"]) as tar:
            for member in tar:
                key, _, name = member.name.partition(".")
                assert name not in found.setdefault(key, {}), f"{member.name} is there twice"
                found[key][name] = tar.extractfile(member).read()
    return [json.loads(members["json"]) | {"key": key, "members": members} for key, members in found.items()]


def frames(sample):
    if "frames.npy" in sample["members"]:
        return np.load(BytesIO(sample["members"]["frames.npy"]))
    images = (data for name, data in sample["members"].items() if name.endswith("jpg"))
    return np.stack([np.asarray(Image.open(BytesIO(data))) for data in images])


def numbers(sample):
    return [read_number(frame) for frame in frames(sample)]


def rejected(out):
    return [json.loads(line) for line in (out / "rejected.jsonl").read_text().splitlines()]


def reasons(out):
    return {line["row"]: line["reason"] for line in rejected(out)}


def accounted_rows(out):
    built = [row for sample in samples(out) for row in sample["rows"]]
    return sorted(built + [line["row"] for line in rejected(out)])


def snapshot(out):
    """The checksum of every file."""
    files = (file for file in out.rglob("*") if file.is_file())
    return {str(file.relative_to(out)): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
