"""The files that describe a whole dataset. `dataset.json` comes last, and makes it readable."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress

from prep.dataset.info import INFO_FILE, REJECTED_FILE, DatasetInfo
from prep.dataset.store import Store
from prep.values import Rejection


def publish_dataset(
    store: Store, info: DatasetInfo, files: Mapping[str, bytes], rejections: Iterable[Rejection] = ()
) -> DatasetInfo:
    """Write `files` (config.json and the tokenizer's), the lists for other readers, and `info`.

    The counts of samples and rejections, and the checksums in `info.files`, are filled in here.
    """
    shardlist = [{"url": s.name, "nsamples": s.samples, "filesize": s.bytes} for s in info.shards]
    wids = {"__kind__": "wids-shard-index-v1", "wids_version": 1, "shardlist": shardlist}
    files = {
        **files,
        "shards/sizes.json": json.dumps({shard.name: shard.samples for shard in info.shards}).encode(),
        "shards/shardindex.json": json.dumps(wids).encode(),
    }
    for name, data in files.items():
        _write_if_changed(store, name, data)
    reasons, rejected_sha256 = write_rejections(store, rejections)
    counts = {
        "samples": sum(shard.samples for shard in info.shards),
        "rejected": reasons.total(),
        "reasons": dict(sorted(reasons.items())),
    }
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in sorted(files.items())}
    info = info.model_copy(
        update={
            "counts": info.counts.model_copy(update=counts),
            "files": digests | {REJECTED_FILE: rejected_sha256},
        }
    )
    _write_if_changed(store, INFO_FILE, info.model_dump_json(indent=2).encode() + b"\n")
    return info


def write_rejections(store: Store, rejections: Iterable[Rejection]) -> tuple[Counter[str], str]:
    """Write rejected.jsonl, and give its count of each reason and its sha256."""
    reasons: Counter[str] = Counter()
    digest = hashlib.sha256()
    with store.create(REJECTED_FILE) as file:
        for rejection in rejections:
            # A file name that is not UTF-8 holds lone surrogates; escaped, they are valid JSON.
            line = (
                json.dumps(rejection._asdict(), ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
            )
            file.write(line)
            digest.update(line)
            reasons[str(rejection.reason)] += 1
    return reasons, digest.hexdigest()


def _write_if_changed(store: Store, name: str, data: bytes) -> None:
    with suppress(FileNotFoundError):
        if store.read(name) == data:
            return
    store.write(name, data)
