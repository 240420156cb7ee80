"""Making users' text safe to show."""

import re

# Captions and file names must not be able to move the cursor, set colours, begin a line or reverse one.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str, *, json: bool = False) -> str:
    """One line, with control characters as escapes. With `json`, those that a JSON string understands."""

    def escape(match: re.Match[str]) -> str:
        code = ord(match[0])
        return f"\\u{code:04x}" if json or code > 0xFF else f"\\x{code:02x}"

    return _CONTROL.sub(escape, text)
