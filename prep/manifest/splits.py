"""The names of splits, in cells and in the paths of files."""

import re
from typing import Any

_ALIASES = {"training": "train", "testing": "test", "valid": "val", "validate": "val", "validation": "val"}
SPLIT_WORD = re.compile(rf"(?<![a-z])(?:train|test|val|dev|{'|'.join(_ALIASES)})(?![a-z])", re.IGNORECASE)


def split_name(cell: Any) -> str:
    name = "" if cell is None or isinstance(cell, dict | list) else str(cell).strip().lower()
    return _ALIASES.get(name, name)
