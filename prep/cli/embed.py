"""`prep embed`."""

from typing import Annotated

from typer import Context, Option

from prep.cli import annotating as flags
from prep.cli.inspect import Out


def embed(
    context: Context,
    out: Out,
    model: Annotated[
        str, Option(metavar="FOLDER|ID", help="A CLIP, SigLIP, X-CLIP or DINOv2 model of transformers.")
    ],
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="The column's name.  [default: after the model]")
    ] = None,
    batch_size: flags.BatchSize = 16,
    device: flags.Device = None,
    precision: flags.Precision = "float32",
    replace: flags.Replace = False,
    part: flags.Part = "0/1",
    engine: flags.Engine = "local",
    address: flags.Address = None,
    workers: flags.Workers = None,
) -> None:
    """Add a vector for each sample, for `search`, `score`, `eval` and finding near copies."""
    from prep.annotate.embed import embedder
    from prep.dataset.reader import DatasetReader
    from prep.progress import Progress

    options, reader = flags.run_options(context), DatasetReader(out)
    flags.run_annotator(reader, embedder(model, name), options, Progress(True), "Embedded")
