"""`prep eval`."""

import json
from typing import Annotated, Any

from typer import Option

from prep.annotate.options import EvalOptions
from prep.cli.annotating import Model
from prep.cli.flags import with_flags
from prep.cli.inspect import Out
from prep.cli.output import say
from prep.progress import Progress


@with_flags(EvalOptions)
def evaluate(
    out: Out,
    model: Model,
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
    **flags: Any,
) -> None:
    """Measure how well a model matches the samples with their captions or labels."""
    from prep.annotate.evaluate import evaluate_dataset
    from prep.dataset.reader import Selection

    options, reader, progress = EvalOptions(**flags), Selection(out), Progress(True)
    figures = evaluate_dataset(reader, model, options, progress)
    if as_json:
        print(json.dumps(figures, indent=2))
    else:
        medium = "image" if reader.recipe.frames == 1 else "video"
        for task, values in figures.items():
            shown = ", ".join(_shown(name, values) for name in values if not name.endswith(("_low", "_high")))
            say(f"{task.replace('video', medium) + ':':<16}{shown}".replace("_", " "))
        say("In brackets are 95% intervals.")
    for note in progress.notes:
        say(note, error=True)


def _shown(name: str, values: dict[str, float]) -> str:
    if f"{name}_low" in values:
        low, high = (100 * values[f"{name}_{end}"] for end in ("low", "high"))
        return f"{name} {values[name]:.1%} ({low:.1f}-{high:.1f})"
    return f"{name} {values[name]:.1%}" if "accuracy" in name else f"{name} {round(values[name], 2):,.10g}"
