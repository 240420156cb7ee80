"""`prep inspect` and `prep verify`."""

from typing import Annotated

import typer

from prep.cli.output import say, say_fields, say_json
from prep.errors import DatasetError

Out = Annotated[str, typer.Argument(help="The folder or URL of a dataset or a view.")]


def inspect(
    out: Out, as_json: Annotated[bool, typer.Option("--json", help="Print all of dataset.json.")] = False
) -> None:
    """Summarise a dataset, with the commands that led to it."""
    from prep.cli.summary import show_dataset
    from prep.dataset.reader import Selection

    reader = Selection(out)
    if as_json:
        say_json(reader.info.model_dump_json(indent=2))
        return
    from prep.columns.sources import history_of

    show_dataset(out, reader.info)
    say_fields(("" if at else "History", line) for at, line in enumerate(history_of(reader)))


def verify(out: Out) -> None:
    """Check every checksum, index, member and count."""
    from prep.dataset.reader import Selection
    from prep.dataset.verify import verify_dataset
    from prep.progress import Progress
    from prep.report.facts import counted, made_by

    reader = Selection(out)
    info, shards, problems = reader.info, reader.shards, []
    with Progress(True).stage("Verifying", "shards", len(shards)) as stage:
        for problem in verify_dataset(reader, stage.counting):
            say(problem, error=True)
            problems.append(problem)
    if problems:
        remedy = f"run again its `prep {made_by(info)}`" + ", into a new folder" * bool(info.selection)
        if copied := info.selection.get("shards"):
            remedy = (
                f"run again its `prep build`, or for shards up to {shards[copied - 1].stem}, which are"
                f" copies, {remedy.removeprefix('run again ')}"
            )
        elif info.view:
            remedy = f"follow `prep verify {reader.whole.store.root}`, or if that is intact, {remedy}"
        raise DatasetError(f"{out} is damaged; to mend it, {remedy}")
    say(f"{out} is intact: {counted(info.counts.samples, 'sample')} in {counted(len(shards), 'shard')}")
