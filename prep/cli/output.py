"""Writing for a terminal."""

import sys
from collections.abc import Iterable

from prep.terminal import printable


def say(text: str, *, error: bool = False) -> None:
    """One line. A line break in `text` is shown as an escape, like any other control character."""
    stream = sys.stderr if error else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def say_json(document: str) -> None:
    """JSON leaves some control characters as they are. Escaped, they still read as the same value."""
    print("\n".join(printable(line, json=True) for line in document.split("\n")), flush=True)


def say_fields(fields: Iterable[tuple[str, str]]) -> None:
    for name, value in fields:
        say(f"{name:<11} {' '.join(value.splitlines())}")
