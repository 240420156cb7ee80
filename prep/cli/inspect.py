"""`prep inspect`."""

from typing import Annotated

import typer

from prep.cli.output import say_json

Out = Annotated[str, typer.Argument(help="A dataset's folder or URL.")]


def inspect(
    out: Out, as_json: Annotated[bool, typer.Option("--json", help="Print all of dataset.json.")] = False
) -> None:
    """Summarise a dataset."""
    from prep.cli.summary import show_dataset
    from prep.dataset.reader import DatasetReader

    info = DatasetReader(out).info
    if as_json:
        say_json(info.model_dump_json(indent=2))
    else:
        show_dataset(out, info)
