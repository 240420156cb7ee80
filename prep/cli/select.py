"""`prep select`."""

from typing import Annotated

from typer import Argument, Option

from prep.cli.inspect import Out
from prep.cli.output import say

Where = Annotated[str | None, Option(metavar="SQL", help='Such as "score > 0.2 and motion > 0.01".')]
Similar = Annotated[
    str | None, Option(metavar="COSINE|auto", help="Samples whose embeddings are this close are copies too.")
]
Model = Annotated[str | None, Option(metavar="FOLDER|ID", help="Whose embeddings, if there are several.")]


def select(
    out: Out,
    new: Annotated[str | None, Argument(help="A new folder or URL for the selected samples.")] = None,
    keys: Annotated[str | None, Option(metavar="FILE", help="Keep the samples with these keys.")] = None,
    where: Where = None,
    not_in: Annotated[
        list[str] | None,
        Option(metavar="OTHER", help="Drop the videos that this dataset has. May be repeated."),
    ] = None,
    dedup: Annotated[bool, Option("--dedup", help="Keep one of each group of copies.")] = False,
    similar: Similar = None,
    model: Model = None,
    cap: Annotated[int | None, Option(metavar="N", help="Keep at most N for each value of --per.")] = None,
    per: Annotated[str | None, Option(metavar="SQL", help="Such as source, or a column of labels.")] = None,
    top: Annotated[
        float | None, Option(metavar="SHARE", help="Keep this share, the highest by --by.")
    ] = None,
    by: Annotated[str | None, Option(metavar="SQL", help="Higher is better: score, or -motion.")] = None,
    split: Annotated[str | None, Option(metavar="train|val", help="One side of a split by video.")] = None,
    val_share: Annotated[
        float | None, Option(metavar="SHARE", help="Of videos in val.  [default: 0.1]")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Draws the split.  [default: 0]")] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Count what each step drops, and copy nothing.")
    ] = False,
) -> None:
    """Copy some samples into a new dataset, without decoding. The steps run in the order below."""
    from prep.cli.summary import show_dataset
    from prep.curate.select import select_dataset

    result = select_dataset(
        out,
        new,
        keys=keys,
        where=where,
        not_in=not_in or (),
        dedup=dedup,
        similar=similar,
        model=model,
        cap=cap,
        per=per,
        top=top,
        by=by,
        split=split,
        val_share=val_share,
        seed=seed,
        dry_run=dry_run,
        progress=True,
    )
    steps = "".join(f"; {step} dropped {count:,}" for step, count in result.dropped.items())
    total = result.kept + sum(result.dropped.values())
    say(f"{'Would keep' if dry_run else 'Kept'} {result.kept:,} of {total:,} samples{steps}.")
    if new and result.dataset:
        show_dataset(new, result.dataset)
    for note in result.notes:
        say(note, error=True)
