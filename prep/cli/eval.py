"""`prep eval`."""

import json
from typing import Annotated

from typer import Context, Option

from prep.cli import annotating as flags
from prep.cli.inspect import Out
from prep.cli.output import say


def evaluate(
    context: Context,
    out: Out,
    model: flags.TextModel,
    classify: Annotated[
        str | None, Option(metavar="COLUMN", help="Also classify among this column's labels.")
    ] = None,
    template: Annotated[
        str | None, Option(metavar="TEXT", help='A label goes at {}.  [default: "a video of {}"]')
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
    batch_size: flags.BatchSize = 16,
    device: flags.Device = None,
    precision: flags.Precision = "float32",
) -> None:
    """Measure how well a model matches the samples with their captions or labels."""
    from prep.annotate.evaluate import evaluate_dataset
    from prep.dataset.reader import DatasetReader
    from prep.progress import Progress

    options, reader = flags.run_options(context), DatasetReader(out)
    figures = evaluate_dataset(reader, model, options, Progress(True), classify=classify, template=template)
    if as_json:
        print(json.dumps(figures, indent=2))
        return
    for task, values in figures.items():
        shown = ", ".join(f"{name} {_shown(name, value)}" for name, value in values.items())
        say(f"{task + ':':<16}{shown}".replace("_", " "))


def _shown(name: str, value: float) -> str:
    return f"{value:.1%}" if "@" in name or "accuracy" in name else f"{round(value, 2):,.10g}"
