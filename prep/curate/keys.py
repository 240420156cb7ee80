"""The samples that a user lists by their keys."""

import codecs
import csv
import io
import os
import re
from array import array
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prep.curate.table import SampleTable
from prep.errors import UsageError
from prep.media.store import Store

Keys = str | os.PathLike[str] | Iterable[str]  # a file, or the keys themselves
_KEY = re.compile(r"([0-9]{9,10})_([0-9]{4,8})")
_CLIPS = 10**8  # A key is compared as one integer, which takes a tenth of the memory.


def listed(table: SampleTable, keys: Keys) -> np.ndarray:
    """The rising numbers of the samples with these keys."""
    is_file = isinstance(keys, str | os.PathLike)
    name, wanted = str(keys) if is_file else "keys", array("q")
    for place, key in _read(name) if isinstance(keys, str | os.PathLike) else enumerate(keys, 1):
        if not (match := _KEY.fullmatch(str(key).strip())):
            raise UsageError(f"{name}, row {place}: {str(key)[:60]!r} is not a key, such as 000000042_0000")
        wanted.append(int(match[1]) * _CLIPS + int(match[2]))
    sql = f"split_part(key, '_', 1)::BIGINT * {_CLIPS} + split_part(key, '_', 2)::BIGINT"
    ours = np.concatenate([np.from_dlpack(batch[0]) for batch in table.batches(sql)])
    distinct = np.unique(np.asarray(wanted))
    numbers = np.flatnonzero(np.append(distinct, -1)[distinct.searchsorted(ours)] == ours)
    if absent := len(distinct) - len(numbers):
        table.progress.tell(f"{absent:,} of the {len(distinct):,} keys are not in {table.reader.store.root}.")
    return numbers


def _read(name: str) -> Iterator[tuple[int, object]]:
    """The column `key` of a table, or else the first word of each line."""
    try:
        data = Store(name).read("")
        if data.startswith(b"PAR1"):
            if "key" not in (file := pq.ParquetFile(pa.BufferReader(data))).schema_arrow.names:
                raise ValueError("it has no column `key`")
            batches = file.iter_batches(columns=["key"])
            yield from enumerate((key for batch in batches for key in batch[0].to_pylist()), 1)
            return
        encoding = "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
        text = io.TextIOWrapper(io.BytesIO(data), encoding, errors="replace", newline="")
        first = text.readline()
        text.seek(0)
        delimiter = next((mark for mark in "\t,;" if mark in first), " ")
        header = [cell.strip().lower() for cell in next(csv.reader([first], delimiter=delimiter), [])]
        if "key" not in header or _KEY.match(header[0]):
            words = (re.split(r"[\s,;]", line.strip(), maxsplit=1)[0].strip('"') for line in text)
            yield from ((place, word) for place, word in enumerate(words, 1) if word)
            return
        column = header.index("key")
        for place, row in enumerate(csv.reader(text, delimiter=delimiter, strict=True), 1):
            if place > 1 and "".join(row).strip():
                yield place, "".join(row[column : column + 1])
    except (OSError, ValueError, csv.Error, pa.ArrowException) as error:
        raise UsageError(
            f"cannot read keys from {name}: {getattr(error, 'strerror', None) or error}"
        ) from None
