"""The annotation tables in a folder or a glob: one table, or the shards and splits of one."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain

from prep.errors import Reason, UsageError
from prep.manifest.columns import fit_layout
from prep.manifest.entries import SPLIT_WORD, DamagedFile, Entry, Reader, RowError, split_name
from prep.manifest.formats.open import open_table
from prep.manifest.layouts import Choice
from prep.manifest.locating import MediaRoot
from prep.media.files import suffix
from prep.media.finding import files_near, without_query
from prep.media.locations import is_url
from prep.media.spool import Spool

_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
_HUB_SHARD = re.compile(r"([^/]+?)-\d{5,}-of-(\d{5,})[^/]*$")
_SHARD_NUMBER = re.compile(r"(?:(?<![a-z0-9])\d+|(?<=part)\d+|part-\d{5}-[^/]*?)(?=(\.[a-z]+)+$)")
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_MOST_TRIED = 24

_Opened = dict[str, Reader | UsageError]


def is_table(name: str) -> bool:
    return suffix(name.removesuffix(".gz")) in _SUFFIXES


class Tables:
    def __init__(self, folder: str, choice: Choice, root: MediaRoot) -> None:
        self._folder, self._choice, self._root, self._spool = folder, choice, root, Spool()

    def one(self, name: str) -> Reader:
        shown = without_query(f"{self._folder}/{name}")[len(self._folder) + 1 :]
        table = open_table(f"{self._folder}/{name}", shown, self._choice, self._spool)
        return fit_layout(table, shown, self._choice, self._root)

    def several(self, names: list[str]) -> Reader:
        """These files, as one table."""
        return self._joined(self._opened(self._in_split(names), {}))

    def metadata(self) -> Reader | None:
        """Hugging Face's table at the top, or those in the folders of the splits, whose paths start there."""
        found = self._near(lambda name: name.lower() in _METADATA, depth=1)
        if (first := next(found, None)) and "/" not in first:
            return self.one(first)
        names = {name.partition("/")[0]: name for name in reversed([first, *found])} if first else {}
        return (
            self._joined({name: self.one(name) for name in sorted(names.values())}, True) if names else None
        )

    def find(self) -> Reader | UsageError | None:
        """The folder's one table, or why its likeliest file is not one. Raises when there are several."""
        families: dict[str, list[str]] = {}
        for name in self._in_split(list(self._near(is_table))):
            family = _SHARD_NUMBER.sub("#", _HUB_SHARD.sub("*", name))
            families.setdefault(SPLIT_WORD.sub("*", family), []).append(name)
        if len(families) > _MOST_TRIED:
            return self._ambiguous(list(families.values()))  # or they are each one medium's notes
        errors, usable = list[UsageError](), list[tuple[list[str], _Opened]]()
        for names in sorted(families.values(), key=lambda names: names[0].endswith(".json")):
            # The second is tried too, so that a first shard which is damaged does not hide the others.
            opened = {name: self._tried(name) for name in names[:2]}
            if any(isinstance(reader, Reader) for reader in opened.values()):
                usable.append((names, opened))
            else:
                errors += [error for error in opened.values() if isinstance(error, UsageError)]
        if len(usable) > 1:
            raise self._ambiguous([names for names, _ in usable])
        if not usable:
            return min(errors, key=lambda error: isinstance(error, DamagedFile), default=None)
        return replace(self._joined(self._opened(*usable[0])), warning=_shortfall(self._folder, usable[0][0]))

    def _in_split(self, names: list[str]) -> list[str]:
        """Without the files whose names put them in another split, unless that leaves none."""
        wanted = split_name(self._choice.options.split)
        return [name for name in names if not wanted or split_name(_split_of(name)) in ("", wanted)] or names

    def _tried(self, name: str) -> Reader | UsageError:
        try:
            return self.one(name)
        except UsageError as error:
            return error

    def _near(self, wanted: Callable[[str], bool], depth: int = 2) -> Iterator[str]:
        return (file[len(self._folder) + 1 :] for file in files_near(self._folder, wanted, depth))

    def _opened(self, names: list[str], opened: _Opened) -> _Opened:
        rest = [name for name in names if name not in opened]
        with ThreadPoolExecutor(8 if is_url(self._folder) else 1) as pool:
            return opened | dict(zip(rest, pool.map(self._tried, rest), strict=True))

    def _joined(self, opened: _Opened, are_inside: bool = False) -> Reader:
        readers = [reader for reader in opened.values() if isinstance(reader, Reader)]
        for name, reader in opened.items():
            # A damaged shard costs its own rows. Any other error can be mended.
            if isinstance(reader, UsageError) and not (readers and isinstance(reader, DamagedFile)):
                raise reader
            if isinstance(reader, Reader) and (own := reader.layout.name) != readers[0].layout.name:
                raise UsageError(f"{name} is {own}, and the others {readers[0].layout.name}: use --append")
        return replace(
            readers[0],
            entries=lambda: chain.from_iterable(_entries(*one, are_inside) for one in opened.items()),
            content=lambda: chain.from_iterable(reader.content() for reader in readers),
            has_splits=are_inside or readers[0].has_splits or any(map(_split_of, opened)),
        )

    def _ambiguous(self, families: list[list[str]]) -> UsageError:
        shown = [names[0] + f" and {len(names) - 1:,} like it" * (len(names) > 1) for names in families[:8]]
        folder, first, options = self._folder, families[0][0], self._choice.options
        return UsageError(
            f"{folder} holds {len(families):,} tables: {'; '.join(shown)}. Give one of them, or a glob, "
            f"in place of the folder, as in {folder}/{first}"
            + f" --media-root {folder}" * ("/" in first)
            + ". With --layout classes, the labels are the names of the folders"
            * bool(options.caption_template)
            + ". With --layout folder, the tables are passed over" * options.uncaptioned
        )


def _entries(name: str, reader: Reader | UsageError, is_inside: bool) -> Iterator[Entry]:
    """A table that `is_inside` the folder of a split gives its paths from there."""
    if isinstance(reader, UsageError):
        yield Entry(name, name, error=RowError(Reason.DAMAGED, str(reader)))
        return
    split, folder = _split_of(name), name.rpartition("/")[0]
    for entry in reader.entries():
        if not is_inside:
            entry.split, entry.folder = entry.split or split, folder
        else:
            is_relative = entry.source and not (is_url(entry.source) or entry.source.startswith("/"))
            entry.split, entry.source = folder, f"{folder}/{entry.source}" if is_relative else entry.source
        yield entry


def _split_of(name: str) -> str | None:
    words, shard = SPLIT_WORD.findall(name), _HUB_SHARD.search(name)
    if shard and (not words or SPLIT_WORD.search(shard[1])):
        return shard[1]
    return words[-1] if words else None


def _shortfall(folder: str, names: list[str]) -> str | None:
    """A download that stopped leaves fewer files than their names count."""
    shards = filter(None, map(_HUB_SHARD.search, names))
    for (split, total), count in Counter((one.string[: one.end(1)], int(one[2])) for one in shards).items():
        if count < total:
            return f"{folder} has only {count:,} of the {total:,} files of {split}; --append adds later ones."
    return None
