"""Hugging Face folders: a metadata table at the top, or one in each split's folder."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from prep.manifest.entries import Entry, Reader
from prep.manifest.listing import children
from prep.manifest.options import ManifestOptions
from prep.manifest.tabular import read_table
from prep.media.locations import is_url

_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_MOST_SPLITS = 32  # a folder with more subfolders than this is not divided into splits


def read_metadata(folder: str, options: ManifestOptions) -> Reader | None:
    """None when the folder has no such table."""
    if name := _table_in(folder):
        return read_table(f"{folder}/{name}", name, options)
    splits = sorted(islice((name for name, is_folder in children(folder) if is_folder), _MOST_SPLITS + 1))
    readers = {
        split: read_table(f"{folder}/{split}/{name}", f"{split}/{name}", options)
        for split in (splits if len(splits) <= _MOST_SPLITS else [])
        if (name := _table_in(f"{folder}/{split}"))
    }
    if not readers:
        return None
    first = next(iter(readers.values()))
    return replace(
        first,
        entries=partial(_entries, readers),
        content=lambda: chain.from_iterable(reader.content() for reader in readers.values()),
        columns=first.columns | {"split": "the folder's name"},
    )


def _table_in(folder: str) -> str | None:
    return min((name for name, _ in children(folder) if name.lower() in _NAMES), default=None)


def _entries(readers: dict[str, Reader]) -> Iterator[Entry]:
    for split, reader in readers.items():
        for entry in reader.entries():
            if entry.source and not (is_url(entry.source) or entry.source.startswith("/")):
                entry.source = f"{split}/{entry.source}"
            entry.split = split
            yield entry
