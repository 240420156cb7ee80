"""The stored forms of released plans, turned into today's as they are read.

Version 1 knew only tars as containers, and stored all the rows of a rejected sample as one value. Neither it
nor version 2 knew media by its bytes, and both counted time from a video's first picture.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from prep.errors import Reason
from prep.manifest.rows import PASSING

VERSION = 3
# What a planning notes of each row, as digests. `name` is from `digests.named`, `text` is of the
# span and caption, and `place` is where the media was. `media` and `stamp` are 0 until it has been read.
SEEN = np.dtype(
    [("row", "<u4"), ("stamp", "<u4"), *((name, "<u8") for name in ("name", "text", "place", "media"))]
)
NAME_ONLY = 1  # the `text` of a row that was planned before media had ids

_TYPED_FORMAT = re.compile(r"\.(parquet|json|jsonl|ndjson)(\.\w+)?$", re.IGNORECASE)


def planning(fields: dict[str, Any]) -> dict[str, Any]:
    if fields.setdefault("version", 1) < VERSION:
        fields["retried"] = sorted(PASSING - {Reason.TOO_LARGE}) if fields["retry"] else []
        source = fields["source"]
        source["typed"] = source.get("typed") or bool(_TYPED_FORMAT.search(source["name"]))
    return fields


def seen(data: bytes, version: int, first_row: int) -> np.ndarray:
    if version == VERSION:
        return np.frombuffer(data, SEEN).copy()
    rows = np.zeros(len(names := np.frombuffer(data, np.uint64)), SEEN)
    rows["row"], rows["name"], rows["text"] = np.arange(len(rows)) + first_row, names, NAME_ONLY
    return rows


def task(stored: list[Any], version: int) -> list[Any]:
    if version == VERSION:
        return stored
    location, member, samples = stored
    return [location, _member(member), [[*sample[:8], None, False, True] for sample in samples]]


def rejections(stored: list[Any]) -> Iterator[list[Any]]:
    if not isinstance(stored[0], str):
        yield stored if len(stored) > 7 else _rejection(*stored)
        return
    location, member, (source, start, end, rows, captions, extras, clip, _), reason, message, _ = stored
    retries = ([location, member, *texts, clip] for texts in zip(captions, extras, strict=True))
    yield from (_rejection(row, source, start, end, reason, message, next(retries, None)) for row in rows)


def receipt(fields: dict[str, Any]) -> dict[str, Any]:
    if "failures" in fields:  # each of them ends with its planning's number
        fields["rejections"] = fields.pop("failures")
        fields["planning"] = max((stored[-1] for stored in fields["rejections"]), default=0)
    return (
        {"media": ""}
        | fields
        | {"rejections": [one for old in fields["rejections"] for one in rejections(old)]}
    )


def _rejection(*stored: Any) -> list[Any]:
    *listed, retry = stored
    if retry:
        location, member, *rest = retry
        member = _member(member)
        # No retry ever took damage in a tar whose members had no names, so none must seem to have.
        is_final = (
            member and member[0] == "tar" and not any(member[3:]) and listed[4] in ("truncated", "damaged")
        )
        retry = None if is_final else [location, member, *rest]
    return [*listed, retry, None]


def _member(member: list[Any] | None) -> list[Any] | None:
    return ["tar", *member] if member and not isinstance(member[0], str) else member
