"""Lists written into a cell as Python literals.

`ast.literal_eval` takes hundreds of bytes of memory a character and cannot be told a depth limit.
"""

import ast
import re
import warnings
from typing import Any

from prep.manifest.entries import MAX_NESTING, malformed, nested_too_deeply

_TOKEN = re.compile(
    r"""\s*+(?:
        (?P<text>'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")
        | (?P<open>[\[(]) | (?P<close>[\])]) | (?P<comma>,)
        | (?P<number>-?\d{1,30}(?:\.\d*)?(?:[eE][+-]?\d+)?)
        | (?P<word>None|nan|null|True|False)
        | (?P<other>.)
    )""",
    re.VERBOSE | re.DOTALL,
)
_WORDS = {"True": True, "False": False}


def parse_list(cell: str, column: str) -> list[Any]:
    """Nested lists of strings and numbers. Tuples become lists."""
    lists: list[list[Any]] = [[]]
    after_value = False
    for match in _TOKEN.finditer(cell.strip()):
        kind = str(match.lastgroup)
        if kind == "other" or (kind != "close" and (kind == "comma") != after_value):
            break
        if kind == "open":
            if len(lists) > MAX_NESTING:
                raise nested_too_deeply()
            lists.append([])
        elif kind == "close":
            if len(lists) == 1:
                break
            finished = lists.pop()
            lists[-1].append(finished)
        elif kind != "comma":
            lists[-1].append(_scalar(kind, match[kind], column))
        after_value = kind not in ("open", "comma")
    else:
        if len(lists) == 1 and len(lists[0]) == 1 and isinstance(lists[0][0], list):
            return lists[0][0]
    raise malformed(f"{column} is not a list: {cell[:60]!r}")


def _scalar(kind: str, token: str, column: str) -> Any:
    if kind == "number":
        return int(token) if token.lstrip("-").isdigit() else float(token)
    if kind == "word":
        return _WORDS.get(token)
    if "\\" not in token:
        return token[1:-1]
    try:
        with warnings.catch_warnings(action="ignore"):  # an unknown escape stays as it is, with a warning
            return ast.literal_eval(token)
    except (SyntaxError, ValueError):
        raise malformed(f"{column} holds a string that cannot be read: {token[:60]!r}") from None
