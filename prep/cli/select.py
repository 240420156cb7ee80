"""`prep select`."""

from typing import Annotated

from typer import Argument, Option

from prep.cli.inspect import Out
from prep.cli.output import say


def select(
    out: Out,
    new: Annotated[str, Argument(help="A new folder or URL for the selected samples.")],
    where: Annotated[
        str | None, Option(metavar="SQL", help='Such as "score > 0.2 and motion > 0.01".')
    ] = None,
    dedup: Annotated[bool, Option("--dedup", help="Keep one of each group of copies.")] = False,
    split: Annotated[str | None, Option(metavar="train|val", help="One side of a split by video.")] = None,
    val_share: Annotated[
        float | None, Option(metavar="SHARE", help="Of videos in val.  [default: 0.1]")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Draws the split.  [default: 0]")] = None,
) -> None:
    """Copy some samples into a new dataset, without decoding."""
    from prep.cli.summary import show_dataset
    from prep.curate.choose import Selection
    from prep.curate.select import select_dataset
    from prep.dataset.reader import DatasetReader
    from prep.media.store import Store
    from prep.progress import Progress

    selection, reader = Selection(where, dedup, split, val_share, seed), DatasetReader(out)
    info, dropped = select_dataset(reader, Store(new), selection, Progress(True))
    steps = "".join(f"; {step} dropped {count:,}" for step, count in dropped.items())
    say(f"Kept {info.counts.samples:,} of {reader.info.counts.samples:,} samples{steps}.")
    show_dataset(new, info)
