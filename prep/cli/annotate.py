"""`prep annotate`."""

from typing import Annotated

from typer import Argument, Context, Option

from prep.cli import annotating as flags
from prep.cli.inspect import Out


def annotate(
    context: Context,
    out: Out,
    table: Annotated[str, Argument(help="A CSV, TSV, JSON Lines or Parquet file with a column `key`.")],
    column: Annotated[
        list[str] | None, Option(metavar="NAME", help="Take this column; repeat it.  [default: take all]")
    ] = None,
    prefix: Annotated[str, Option(metavar="TEXT", help="Goes before each column's name.")] = "",
    encoding: Annotated[str | None, Option(metavar="NAME", help="The text's.  [default: utf-8]")] = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="Of its folder.  [default: after the table]")
    ] = None,
    replace: flags.Replace = False,
    part: flags.Part = "0/1",
    engine: flags.Engine = "local",
    address: flags.Address = None,
    workers: flags.Workers = None,
) -> None:
    """Add the columns of your own table, joined on each sample's key."""
    from prep.annotate.join import table_annotator
    from prep.dataset.reader import DatasetReader
    from prep.progress import Progress

    options, reader, progress = flags.run_options(context), DatasetReader(out), Progress(True)
    annotator = table_annotator(
        reader, table, progress, name, columns=column, prefix=prefix, encoding=encoding
    )
    flags.run_annotator(reader, annotator, options, progress, "Annotated")
