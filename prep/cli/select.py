"""`prep select`, `prep rewrite` and `prep merge`, which make a dataset from others."""

from collections.abc import Sequence
from typing import Annotated, Any

from typer import Argument

from prep.cli.flags import with_flags
from prep.cli.inspect import Out
from prep.cli.output import say
from prep.curate.options import MergeOptions, RewriteOptions, SelectOptions
from prep.dataset.info import DatasetInfo
from prep.errors import UsageError


@with_flags(SelectOptions)
def select(
    out: Out,
    new: Annotated[str | None, Argument(help="A new folder or URL for the selected samples.")] = None,
    **flags: Any,
) -> None:
    """Choose samples and captions for a view or a copy. The steps run in the order below."""
    from prep.curate.select import select_dataset

    result = select_dataset(out, new, progress=True, **flags)
    say(result.summary)
    _show(new or "", result.dataset, result.notes)


@with_flags(RewriteOptions)
def rewrite(
    out: Out,
    new: Annotated[str, Argument(help="A new folder or URL for the rewritten dataset.")],
    more: Annotated[list[str] | None, Argument(hidden=True, metavar="COLUMN")] = None,
    **flags: Any,
) -> None:
    """Copy a dataset with other captions or another tokenizer, without decoding."""
    from prep.curate.rewrite import rewrite_dataset

    # An option takes one value, so the further columns of `--captions a b` arrive as arguments.
    if more and len(flags.get("captions", ())) != 1:
        raise UsageError(f"{more[0]!r} is unexpected: several columns go after one --captions")
    flags["captions"] = [*flags.get("captions", ()), *(more or ())]
    result = rewrite_dataset(out, new, progress=True, **flags)
    _show(new, result.dataset, result.notes)


@with_flags(MergeOptions)
def merge(
    folders: Annotated[
        list[str], Argument(metavar="A B ... NEW", help="Datasets or views, and then a new folder or URL.")
    ],
    **flags: Any,
) -> None:
    """Copy datasets of one recipe into one, without decoding."""
    from prep.curate.merge import merge_datasets

    result = merge_datasets(folders[:-1], folders[-1], progress=True, **flags)
    _show(folders[-1], result.dataset, result.notes)


def _show(new: str, info: DatasetInfo | None, notes: Sequence[str]) -> None:
    from prep.cli.summary import show_dataset

    if info:
        show_dataset(new, info)
    for note in notes:
        say(note, error=True)
