"""`prep annotate`."""

from typing import Annotated, Any

from typer import Argument

from prep.annotate.options import TableOptions
from prep.cli.annotating import run_annotator
from prep.cli.flags import with_flags
from prep.cli.inspect import Out
from prep.progress import Progress


@with_flags(TableOptions)
def annotate(
    out: Out,
    table: Annotated[str, Argument(help="A CSV, TSV, JSON or Parquet file with a column `key` or `source`.")],
    **flags: Any,
) -> None:
    """Add the columns of your own table, joined on each sample's key or source."""
    from prep.annotate.join import table_annotator
    from prep.dataset.reader import Selection

    options, reader, progress = TableOptions(**flags), Selection(out), Progress(True)
    run_annotator(reader, table_annotator(reader, table, options, progress), options, progress, "Annotated")
