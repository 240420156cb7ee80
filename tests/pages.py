"""Running the examples of a manual page, as its reader would, in the current folder and in this process."""

import io
import re
import runpy
import shlex
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

from tests.commands import prep_here

ROOT = Path(__file__).parent.parent


class Step(NamedTuple):
    text: str  # a command, or a block of Python
    printed: str


def run_page(page, *sections, replacing=None, names=None):
    """Run the `sh` and `python` blocks under these `##` headings of a page such as "docs/annotating.md".

    "#" stands for the text before the first of them. With no heading, all of the page runs. Each shell line
    must be a `prep` command; those of `pip`, `sudo` and `scripts/` are passed over. Python blocks share the
    dict `names`. `replacing` swaps texts first, such as a model's name.
    """
    text = (ROOT / page).read_text()
    for old, new in (replacing or {}).items():
        assert old in text, f"{page} does not say {old!r}"
        text = text.replace(old, str(new))
    first, *others = re.split(r"^## ", text, flags=re.M)
    parts = {"#": first} | dict(part.partition("\n")[::2] for part in others)
    chosen = "\n".join(parts[heading] for heading in sections or parts)
    steps, names = [], {} if names is None else names
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", chosen, re.M | re.S):
        if language == "python":
            steps.append(Step(block, _run_python(block, names)))
        for line in block.replace("\\\n", " ").splitlines() if language == "sh" else ():
            if not re.match("pip |sudo |scripts/", line) and (words := shlex.split(line, comments=True)):
                assert words[0] == "prep", f"{page} has a command that cannot be run here: {line}"
                steps.append(Step(shlex.join(words), prep_here(*words[1:])))
    assert steps, f"{page} has no example under {sections}"
    return steps


def _run_python(block, names):
    with tempfile.NamedTemporaryFile("w", suffix=".py") as file, redirect_stdout(io.StringIO()) as printed:
        print(block, file=file, flush=True)
        names |= runpy.run_path(file.name, names)
    return printed.getvalue()
