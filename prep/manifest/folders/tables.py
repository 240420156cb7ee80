"""The annotation tables in a folder or a glob: one table, or the shards and splits of one."""

import re
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain

from prep.errors import Reason, UsageError
from prep.manifest.entries import DamagedFile, Entry, Reader, RowError
from prep.manifest.files import suffix
from prep.manifest.finding import files_near
from prep.manifest.options import ManifestOptions
from prep.manifest.splits import SPLIT_WORD, split_name
from prep.manifest.spool import Spool
from prep.manifest.tabular import read_table
from prep.media.locations import is_url

_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
_HUB_SHARD = re.compile(r"([^/]+?)-\d{5,}-of-(\d{5,})[^/]*$")
_SHARD_NUMBER = re.compile(r"(?:(?<![a-z0-9])\d+|(?<=part)\d+|part-\d{5}-[^/]*?)(?=(\.[a-z]+)+$)")
_MOST_TRIED = 24


def is_table(name: str) -> bool:
    return suffix(name.removesuffix(".gz")) in _SUFFIXES


def find_table(folder: str, options: ManifestOptions) -> Reader | UsageError | None:
    """The folder's one table, or why its likeliest file is not one. Raises when there are several."""
    families: dict[str, list[str]] = {}
    for name in _in_split([file[len(folder) + 1 :] for file in files_near(folder, is_table)], options):
        family = _SHARD_NUMBER.sub("#", _HUB_SHARD.sub("*", name))
        families.setdefault(SPLIT_WORD.sub("*", family), []).append(name)
    if len(families) > _MOST_TRIED:
        return _several(folder, list(families.values()), options)  # or they are each one medium's notes
    spool, errors = Spool(), list[UsageError]()
    usable: list[tuple[list[str], dict[str, Reader | UsageError]]] = []
    for names in sorted(families.values(), key=lambda names: names[0].endswith(".json")):
        # The second is tried too, so that a first shard which is damaged does not hide the others.
        opened = {name: _open(folder, options, spool, name) for name in names[:2]}
        if any(isinstance(reader, Reader) for reader in opened.values()):
            usable.append((names, opened))
        else:
            errors += [error for error in opened.values() if isinstance(error, UsageError)]
    if len(usable) > 1:
        raise _several(folder, [names for names, _ in usable], options)
    if not usable:
        return min(errors, key=lambda error: isinstance(error, DamagedFile), default=None)
    return replace(_joined(folder, *usable[0], options, spool), warning=_shortfall(folder, usable[0][0]))


def _shortfall(folder: str, names: list[str]) -> str | None:
    """A download that stopped leaves fewer files than their names count."""
    shards = filter(None, map(_HUB_SHARD.search, names))
    for (split, total), count in Counter((one.string[: one.end(1)], int(one[2])) for one in shards).items():
        if count < total:
            return f"{folder} has only {count:,} of the {total:,} files of {split}; --append adds later ones."
    return None


def read_tables(folder: str, names: list[str], options: ManifestOptions) -> Reader:
    """These files of the folder, as one table."""
    return _joined(folder, _in_split(names, options), {}, options, Spool())


def _split_of(name: str) -> str | None:
    words, shard = SPLIT_WORD.findall(name), _HUB_SHARD.search(name)
    if shard and (not words or SPLIT_WORD.search(shard[1])):
        return shard[1]
    return words[-1] if words else None


def _in_split(names: list[str], options: ManifestOptions) -> list[str]:
    """Without the files whose names put them in another split, unless that leaves none."""
    wanted = split_name(options.split)
    return [name for name in names if not wanted or split_name(_split_of(name)) in ("", wanted)] or names


def _open(folder: str, options: ManifestOptions, spool: Spool, name: str) -> Reader | UsageError:
    try:
        return read_table(f"{folder}/{name}", name, options, spool)
    except UsageError as error:
        return error


def _joined(
    folder: str,
    names: list[str],
    opened: dict[str, Reader | UsageError],
    options: ManifestOptions,
    spool: Spool,
) -> Reader:
    rest = [name for name in names if name not in opened]
    with ThreadPoolExecutor(8 if is_url(folder) else 1) as pool:
        opened = opened | dict(zip(rest, pool.map(partial(_open, folder, options, spool), rest), strict=True))
    readers = [reader for reader in opened.values() if isinstance(reader, Reader)]
    for reader in opened.values():
        # A damaged shard costs its own rows. Any other error can be mended.
        if isinstance(reader, UsageError) and not (readers and isinstance(reader, DamagedFile)):
            raise reader
    first = readers[0]
    for name, reader in opened.items():
        if isinstance(reader, Reader) and reader.layout != first.layout:
            raise UsageError(f"{name} is {reader.layout}, and the others {first.layout}: use --append")
    split = {"split": "the file's name"} if any(map(_split_of, names)) else {}
    return replace(
        first,
        entries=partial(_entries, opened),
        content=lambda: chain.from_iterable(reader.content() for reader in readers),
        columns=first.columns if "split" in first.columns else first.columns | split,
    )


def _entries(readers: dict[str, Reader | UsageError]) -> Iterator[Entry]:
    for name, reader in readers.items():
        if isinstance(reader, UsageError):
            yield Entry(name, name, error=RowError(Reason.DAMAGED, str(reader)))
            continue
        split, folder = _split_of(name), name.rpartition("/")[0]
        for entry in reader.entries():
            entry.split, entry.folder = entry.split or split, folder
            yield entry


def _several(folder: str, families: list[list[str]], options: ManifestOptions) -> UsageError:
    shown = [names[0] + f" and {len(names) - 1:,} like it" * (len(names) > 1) for names in families[:8]]
    first = families[0][0]
    return UsageError(
        f"{folder} holds {len(families):,} tables: {'; '.join(shown)}. Give one of them, or a glob, "
        f"in place of the folder, as in {folder}/{first}"
        + f" --media-root {folder}" * ("/" in first)
        + ". With --layout classes, the labels are the names of the folders" * bool(options.templates)
    )
