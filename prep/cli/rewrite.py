"""`prep rewrite`."""

from typing import Annotated

from typer import Argument, Option

from prep.cli.inspect import Out
from prep.cli.output import say
from prep.errors import UsageError


def rewrite(
    out: Out,
    new: Annotated[str, Argument(help="A new folder or URL for the rewritten dataset.")],
    more: Annotated[list[str] | None, Argument(hidden=True, metavar="COLUMN")] = None,
    captions: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN ...",
            help="Columns of text that become the captions. `caption` is the present ones.",
        ),
    ] = None,
    tokenizer: Annotated[str | None, Option(metavar="FOLDER|ID", help="Tokenize with this one.")] = None,
    context_length: Annotated[int | None, Option(metavar="N", help="Tokens in a caption's row.")] = None,
) -> None:
    """Copy a dataset with other captions or another tokenizer, without decoding."""
    from prep.cli.summary import show_dataset
    from prep.curate.rewrite import rewrite_dataset

    # An option takes one value, so the further columns of `--captions a b` arrive as arguments.
    if more and len(captions or ()) != 1:
        raise UsageError(f"{more[0]!r} is unexpected: several columns go after one --captions")
    columns = [*(captions or ()), *(more or ())]
    result = rewrite_dataset(
        out, new, captions=columns, tokenizer=tokenizer, context_length=context_length, progress=True
    )
    show_dataset(new, result.dataset)
    for note in result.notes:
        say(note, error=True)
