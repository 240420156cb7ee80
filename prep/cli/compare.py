"""`prep compare`."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from prep.cli.flags import with_flags
from prep.cli.output import say, say_json
from prep.comparing.options import CompareOptions


@with_flags(CompareOptions)
def compare(
    selections: Annotated[
        list[str], Argument(help="Datasets or views. The others are held against the first.")
    ],
    as_json: Annotated[
        bool, Option("--json", help="Print the figures as JSON, for `report --compare`.")
    ] = False,
    **flags: Any,
) -> None:
    """Show which selection trains the better model, with small heads on frozen embeddings."""
    from prep.comparing import compare

    found = compare.compare(selections, progress=True, **flags)
    if as_json:
        say_json(json.dumps({"selections": found.selections}, indent=2, ensure_ascii=False))
    for line in () if as_json else found.lines():
        say(line)
    for note in found.notes:
        say(note, error=True)
