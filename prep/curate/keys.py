"""The samples that a user lists by their keys."""

import codecs
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.columns.table import SampleTable
from prep.columns.user_table import read_file
from prep.dataset.info import INFO_FILE
from prep.dataset.reader import Selection
from prep.errors import UsageError
from prep.manifest.entries import read_lines
from prep.media.files import open_stored, reading
from prep.media.store import Store

Keys = str | os.PathLike[str] | Iterable[str]  # a file, a dataset, or the keys themselves
_KEY = r"(?P<row>[0-9]{9,10})_(?P<clip>[0-9]{4,8})"
_CLIPS = 10**8  # A key is compared as one integer, which takes a tenth of the memory.
_KEY_SQL = f"split_part(key, '_', 1)::BIGINT * {_CLIPS} + split_part(key, '_', 2)::BIGINT"
_FIRST_WORD = re.compile(r'[\s"]*([^\s,;"]*)')
_AT_ONCE = 1 << 16


def listed(table: SampleTable, keys: Keys) -> np.ndarray:
    """The rising numbers of the samples with these keys."""
    if not isinstance(keys, str | os.PathLike):
        wanted = _parsed("keys", _batched(map(str, keys)))
    elif _is_dataset(name := os.fspath(keys)):
        wanted = _of_dataset(table, name)
    else:
        wanted = _parsed(name, _read(name))
    (ours,), distinct = _values(table, _KEY_SQL), np.unique(wanted)
    numbers = np.flatnonzero(np.append(distinct, -1)[distinct.searchsorted(ours)] == ours)
    if absent := len(distinct) - len(numbers):
        table.progress.tell(f"{absent:,} of the {len(distinct):,} keys are not in {table.reader.store.root}.")
    return numbers


def _values(table: SampleTable, *expressions: str) -> list[np.ndarray]:
    batches = [
        [np.from_dlpack(one) for one in batch.columns] for batch in table.batches(", ".join(expressions))
    ]
    return [np.concatenate(column) for column in zip(*batches, strict=True)]


def _is_dataset(location: str) -> bool:
    with suppress(OSError):
        return "?" not in location and Store(location).exists(INFO_FILE)
    return False


def _of_dataset(table: SampleTable, other: str) -> np.ndarray:
    """Each build numbers its own rows, so a key may mean another sample there."""
    sql = (
        _KEY_SQL,
        "if(media_id IS NULL, 0::UBIGINT, hash(media_id))",
        "hash(source)",
        "hash(round(start, 1))",
    )
    with closing(SampleTable(Selection(other), table.progress)) as opened:
        (keys, *ours), (wanted, *theirs) = _values(table, *sql), _values(opened, *sql)
    _, here, there = np.intersect1d(keys, wanted, assume_unique=True, return_indices=True)
    same_id, same_source, same_start = (a[here] == b[there] for a, b in zip(ours, theirs, strict=True))
    has_ids = (ours[0][here] != 0) & (theirs[0][there] != 0)
    if len(odd := keys[here[~(np.where(has_ids, same_id, same_source) & same_start)]]):
        raise UsageError(
            f"the key {odd[0] // _CLIPS:09d}_{odd[0] % _CLIPS:04d} is another sample in {other} than in"
            f" {table.reader.store.root}: --keys takes a dataset that comes from the same build"
        )
    return wanted


def _read(name: str) -> Iterable[pa.Array]:
    """The first word of each line, or else the column `key` of a table."""
    with reading(name), open_stored(name) as file:  # PowerShell's `>` writes UTF-16
        encoding = "utf-16" if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else None

    def words() -> Iterator[str]:
        return (_FIRST_WORD.findall(str(line))[0] for _, line in read_lines(name, encoding))

    if re.fullmatch(f"{_KEY}|", first := next(filter(None, words()), "")):
        return _batched(words())
    try:
        return read_file(name, encoding, ["key"], alone=True).rows["key"].cast(pa.string()).chunks
    except (UsageError, pa.ArrowException) as error:
        raise UsageError(f"{name} is no list of keys, since row 1 has {first!r:.60}, and {error}") from None


def _batched(words: Iterator[str]) -> Iterator[pa.Array]:
    while batch := list(islice(words, _AT_ONCE)):
        yield pa.array([word.encode(errors="replace") for word in batch], pa.string())


def _parsed(name: str, batches: Iterable[pa.Array]) -> np.ndarray:
    found, before = [np.empty(0, np.int64)], 0
    for batch in batches:
        words = pc.utf8_trim_whitespace(batch).fill_null("")
        parts = pc.extract_regex(words, f"^{_KEY}$")
        if (at := pc.index(pc.and_(parts.is_null(), pc.not_equal(words, "")), True).as_py()) >= 0:
            word = words[at].as_py()
            raise UsageError(
                f"{name}, row {before + at + 1}: {word!r:.60} is not a key, such as 000000042_0000"
            )
        rows, clips = (part.cast(pa.int64()).to_numpy() for part in parts.drop_null().flatten())
        found.append(rows * _CLIPS + clips)
        before += len(batch)
    return np.concatenate(found)
