"""The flags and the summary that the commands which write columns share."""

from dataclasses import fields
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from prep.cli.output import say

if TYPE_CHECKING:
    from prep.annotate.annotator import Annotator, RunOptions
    from prep.annotate.run import AnnotationResult
    from prep.dataset.reader import DatasetReader
    from prep.progress import Progress

TextModel = Annotated[
    str, Option(metavar="FOLDER|ID", help="A CLIP, SigLIP or X-CLIP model of transformers.")
]
Name = Annotated[str, Option("--name", metavar="NAME", help="The column's name.")]
BatchSize = Annotated[int, Option(min=1, metavar="N", help="Samples given to the model at once.")]
Device = Annotated[str | None, Option(metavar="NAME", help="By default the GPU, if there is one.")]
Precision = Annotated[str, Option(metavar="TYPE", help="float32, bfloat16 or float16.")]
Replace = Annotated[bool, Option("--replace", help="Overwrite what something else wrote under this name.")]
Part = Annotated[str, Option(metavar="I/N", help="Do one of N parts, as a task of a job array.")]
Engine = Annotated[str, Option(metavar="NAME", help="local or ray.")]
Address = Annotated[
    str | None, Option(metavar="HOST:PORT", help="The Ray cluster.  [default: start one here]")
]
Workers = Annotated[int | None, Option(min=1, metavar="N", help="Shards at once on Ray.  [default: fill it]")]


def run_options(context: Context) -> "RunOptions":
    from prep.annotate.annotator import RunOptions

    names = {field.name for field in fields(RunOptions)}
    return RunOptions(**{name: value for name, value in context.params.items() if name in names})


def run_annotator(
    reader: "DatasetReader", annotator: "Annotator", options: "RunOptions", progress: "Progress", done: str
) -> "AnnotationResult":
    """`done` is the verb of the summary, such as "Scored"."""
    from prep.annotate.run import annotate_dataset
    from prep.report.facts import counted

    result, origin = annotate_dataset(reader, annotator, options, progress), annotator.origin
    source = origin.get("model") or origin["table"]
    if result.annotated:
        say(f"{done} {counted(result.annotated, 'sample')} with {source}, as {result.name}.")
    elif result.complete:
        say(f"All samples have {'columns' if 'table' in origin else origin['kind'] + 's'} from {source}.")
    if not result.complete:
        say(f"Part {options.part} is done. The columns can be used once all parts are.")
    for note in result.notes:
        say(note)
    return result
