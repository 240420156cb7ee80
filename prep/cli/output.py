"""Writing for a terminal."""

import re
import sys
from collections.abc import Iterable

# Captions and file names must not be able to move the cursor or set colours.
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def say(text: str, *, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    text = _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def say_fields(fields: Iterable[tuple[str, str]]) -> None:
    for name, value in fields:
        say(f"{name:<11} {' '.join(value.splitlines())}")
