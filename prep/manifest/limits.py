"""Sizes that no real manifest reaches. They keep a damaged one from taking all memory."""

from typing import Any

from prep.errors import Reason
from prep.manifest.entries import RowError

MAX_CAPTION_BYTES = 2**16
MAX_ROW_CHARACTERS = 2**22  # a row with all its cells, one item of a JSON file, or one subtitle cue
MAX_NESTING = 32  # lists and objects inside each other in a cell


def row_too_large() -> RowError:
    return RowError(Reason.TOO_LARGE, f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters")


def nested_too_deeply() -> RowError:
    return RowError(Reason.TOO_LARGE, f"a cell is nested over the limit of {MAX_NESTING} levels")


def check_nesting(row: dict[str, Any]) -> None:
    level: list[Any] = [row]
    for _ in range(MAX_NESTING + 1):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            return
    raise nested_too_deeply()
