"""The commands that a dataset records. It may be published, so they hold no password or signature."""

import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

_URL = re.compile(r"([A-Za-z][\w+.-]*://)(?:[^/\s]*@)?([^?#\s]*)(?:[?#]\S*)?")


def without_secrets(text: str) -> str:
    """URLs lose their user, password, query and fragment."""
    return _URL.sub(r"\1\2", text)


def command(verb: str, arguments: Iterable[object], flags: Mapping[str, Any]) -> str:
    """A line for a shell. `flags` are Python's keywords, and those that are None are left out."""
    words = ["prep", verb, *(without_secrets(str(argument)) for argument in arguments)]
    for name, value in flags.items():
        flag = name.replace("_", "-")
        for one in value if isinstance(value, list | tuple) else [value]:
            if isinstance(one, bool):
                words.append(f"--{flag}" if one else f"--no-{flag}")
            elif one is not None:
                words += [f"--{flag}", without_secrets(str(one))]
    return shlex.join(words)
