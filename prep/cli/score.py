"""`prep score`."""

import os
from typing import Annotated

from typer import Option

from prep.cli.inspect import Out
from prep.cli.output import say


def score(
    out: Out,
    model: Annotated[str, Option(metavar="FOLDER|ID", help="A CLIP or X-CLIP model of transformers.")],
    batch_size: Annotated[int, Option(min=1, metavar="N", help="Samples scored at once.")] = 16,
    device: Annotated[str | None, Option(metavar="NAME", help="By default the GPU, if there is one.")] = None,
    replace: Annotated[bool, Option("--replace", help="Overwrite another model's scores.")] = False,
) -> None:
    """Add each sample's caption-to-video similarity, for `select` and `report`."""
    from contextlib import closing

    from prep.annotate.score import score_dataset
    from prep.curate.table import SampleTable
    from prep.dataset.reader import DatasetReader
    from prep.progress import Progress

    reader = DatasetReader(out)
    model = os.path.abspath(model) if os.path.isdir(model) else model
    count = score_dataset(
        reader, model, batch_size=batch_size, device=device, replace=replace, progress=Progress(True)
    )
    with closing(SampleTable(reader)) as table:
        (spread,) = table.query("SELECT quantile_cont(score, [0.1, 0.5, 0.9]) FROM samples").fetchone()
    say(f"Scored {count:,} samples with {model}." if count else f"All samples have scores from {model}.")
    say("10% are below {:.3f}, half below {:.3f} and 90% below {:.3f}.".format(*spread))
