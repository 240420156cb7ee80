"""`prep search`."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from prep.annotate.options import SearchOptions
from prep.cli.flags import with_flags
from prep.cli.inspect import Out
from prep.cli.output import say, say_json
from prep.progress import Progress


@with_flags(SearchOptions)
def search(
    out: Out,
    text: Annotated[str, Argument(help="What to look for.")],
    model: Annotated[
        str | None, Option(metavar="FOLDER|ID", help="Whose embeddings, when there are several.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print a list of objects.")] = False,
    **flags: Any,
) -> None:
    """Show the samples that match a text best, by the vectors of `embed`."""
    from prep.annotate.search import search_dataset
    from prep.dataset.reader import Selection

    matches = search_dataset(Selection(out), text, model, SearchOptions(**flags), Progress(True))
    if as_json:
        say_json(json.dumps(matches, indent=2))
        return
    for match in matches:
        say(" ".join("{similarity:6.3f}  {key}  {source}  {caption:.100}".format(**match).splitlines()))
