"""`prep search`."""

import json
from typing import Annotated

from typer import Argument, Option

from prep.cli.annotating import Device
from prep.cli.inspect import Out
from prep.cli.output import say


def search(
    out: Out,
    text: Annotated[str, Argument(help="What to look for.")],
    model: Annotated[
        str | None, Option(metavar="FOLDER|ID", help="Whose embeddings, when there are several.")
    ] = None,
    top: Annotated[int, Option(min=1, metavar="N", help="Samples to show.")] = 10,
    device: Device = None,
    as_json: Annotated[bool, Option("--json", help="Print a list of objects.")] = False,
) -> None:
    """Show the samples that match a text best, by the vectors of `embed`."""
    from prep.annotate.search import search_dataset
    from prep.dataset.reader import DatasetReader

    matches = search_dataset(DatasetReader(out), text, model=model, top=top, device=device)
    if as_json:
        print(json.dumps(matches, indent=2))
        return
    for match in matches:
        say(" ".join("{similarity:6.3f}  {key}  {source}  {caption:.100}".format(**match).splitlines()))
