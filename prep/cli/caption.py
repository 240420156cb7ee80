"""`prep caption`."""

from typing import Annotated

from typer import Context, Option

from prep.cli import annotating as flags
from prep.cli.inspect import Out


def caption(
    context: Context,
    out: Out,
    model: Annotated[str, Option(metavar="FOLDER|ID", help="A video-language model, such as SmolVLM2.")],
    prompt: Annotated[
        str | None,
        Option(metavar="TEXT", help="What it is asked.  [default: to describe it in one sentence]"),
    ] = None,
    frames: Annotated[int, Option(min=1, metavar="N", help="The most frames that it is shown.")] = 8,
    max_tokens: Annotated[int, Option(min=1, metavar="N", help="The most tokens that it writes.")] = 64,
    name: flags.Name = "generated_caption",
    batch_size: flags.BatchSize = 4,
    device: flags.Device = None,
    precision: flags.Precision = "float32",
    replace: flags.Replace = False,
    part: flags.Part = "0/1",
    engine: flags.Engine = "local",
    address: flags.Address = None,
    workers: flags.Workers = None,
) -> None:
    """Add a caption that a model writes for each sample, for `rewrite`."""
    from prep.annotate.caption import captioner
    from prep.dataset.reader import DatasetReader
    from prep.progress import Progress

    options, reader = flags.run_options(context), DatasetReader(out)
    annotator = captioner(reader, model, name, prompt=prompt, frames=frames, max_tokens=max_tokens)
    flags.run_annotator(reader, annotator, options, Progress(True), "Captioned")
