"""Publishing the files that describe a whole dataset. `dataset.json` comes last, and makes it readable.

No storage replaces several files at once. So the new checksums are noted in a journal first, and until
`dataset.json` has followed, a file is sound when it matches either of the two.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress

from prep.dataset.info import FORMAT_VERSION, INFO_FILE, REJECTED_FILE, DatasetInfo
from prep.dataset.lock import DatasetLock
from prep.errors import PrepError
from prep.manifest.rows import Rejection
from prep.media.store import Draft, Store

_JOURNAL = "unfinished-commit.json"
# Without a dataset.json, as after a build that stopped early, our lists are known by the form of their lines.
_LINES = {
    REJECTED_FILE: rb'\{"row": \d+, .*"message": ".*"\}',
    "shards/sizes.json": rb'\{("\d+\.tar": \d+(, )?)*\}',
    "shards/shardindex.json": rb'\{"__kind__": "wids-shard-index-v1", .*"filesize": \d+\}\]\}',
}


def commit(
    lock: DatasetLock, info: DatasetInfo, files: Mapping[str, bytes], rejections: Iterable[Rejection] = ()
) -> DatasetInfo:
    """Write `files` (config.json and the tokenizer's), the lists for other readers, and `info`.

    The counts of samples and rejections, and the checksums in `info.files`, are filled in here.
    """
    store, reasons = lock.store, Counter[str]()
    shardlist = [{"url": s.name, "nsamples": s.samples, "filesize": s.bytes} for s in info.shards]
    wids = {"__kind__": "wids-shard-index-v1", "wids_version": 1, "shardlist": shardlist}
    files = {
        **files,
        "shards/sizes.json": json.dumps({shard.name: shard.samples for shard in info.shards}).encode(),
        "shards/shardindex.json": json.dumps(wids).encode(),
    }
    contents: dict[str, Iterable[bytes]] = {name: [data] for name, data in sorted(files.items())}
    checksums = _replace(lock, contents | {REJECTED_FILE: _lines(rejections, reasons)})

    counts = {
        "samples": sum(shard.samples for shard in info.shards),
        "rejected": reasons.total(),
        "reasons": dict(sorted(reasons.items())),
    }
    changes = {"format_version": FORMAT_VERSION, "files": checksums}
    info = info.model_copy(update=changes | {"counts": info.counts.model_copy(update=counts)})
    text = info.model_dump_json(indent=2).encode() + b"\n"
    if checksum(store, INFO_FILE) != hashlib.sha256(text).hexdigest():
        store.write(INFO_FILE, text)
    store.remove(_JOURNAL)
    ours = "|".join(re.escape(name.rpartition("/")[2]) for name in [*checksums, INFO_FILE, _JOURNAL])
    for folder in ("", "shards"):
        store.remove_matching(folder, ours, drafts_only=True)
    return info


def list_rejections(lock: DatasetLock, rejections: Iterable[Rejection]) -> None:
    """Write `rejected.jsonl` alone, for a build that stops before it has published anything."""
    _replace(lock, {REJECTED_FILE: _lines(rejections, Counter())})
    lock.store.remove(_JOURNAL)


def published_info(store: Store) -> DatasetInfo | None:
    """None when `dataset.json` is absent or damaged."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return DatasetInfo.model_validate_json(store.read(INFO_FILE))
    return None


def journal(store: Store) -> dict[str, list[str]]:
    """For each file, the checksums that unfinished commits may have given it."""
    with suppress(FileNotFoundError, ValueError, TypeError, AttributeError), store.if_shown():
        return {name: list(sums) for name, sums in json.loads(store.read(_JOURNAL)).items()}
    return {}


def checksum(store: Store, name: str) -> str | None:
    digest = hashlib.sha256()
    try:
        for chunk in store.chunks(name, 8 << 20):
            digest.update(chunk)
    except FileNotFoundError:
        return None
    return digest.hexdigest()


def _replace(lock: DatasetLock, contents: Mapping[str, Iterable[bytes]]) -> dict[str, str]:
    """Write the files that have changed, but over none that we cannot show to be ours. Gives checksums."""
    store, changed, checksums = lock.store, [], dict[str, str]()
    published, noted = getattr(published_info(store), "files", {}), journal(store)
    with ExitStack() as stack:
        for name, chunks in contents.items():
            draft, digest = Draft(store, name), hashlib.sha256()
            stack.callback(draft.discard)
            for chunk in chunks:
                draft.file.write(chunk)
                digest.update(chunk)
            new, found = checksums.setdefault(name, digest.hexdigest()), checksum(store, name)
            if found == new:
                continue
            known = found in (None, published.get(name), *noted.get(name, ()))
            if known or (not published and _has_our_form(store, name)):
                noted.setdefault(name, []).append(new)
                changed.append(draft)
            elif new == published.get(name):
                lock.progress.tell(
                    f"{store.url(name)} was edited and is left so. Remove it to get ours back."
                )
            else:
                raise PrepError(
                    f"{store.url(name)} has to be replaced, but it is not as prep wrote it:"
                    " move it away, and run the same command again"
                )
        lock.check()
        if changed:
            store.write(_JOURNAL, json.dumps(noted).encode())
        for draft in changed:
            draft.commit()
    return checksums


def _lines(rejections: Iterable[Rejection], reasons: Counter[str]) -> Iterator[bytes]:
    for rejection in rejections:
        reasons[str(rejection.reason)] += 1
        # A file name that is not UTF-8 holds lone surrogates. Escaped, they are valid JSON.
        yield json.dumps(rejection.listed(), ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _has_our_form(store: Store, name: str) -> bool:
    return name in _LINES and all(re.fullmatch(_LINES[name], line) for line in store.lines(name))
