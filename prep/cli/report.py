"""`prep report`."""

from typing import Annotated, Any

from typer import Option

from prep.cli.flags import with_flags
from prep.cli.inspect import Out
from prep.cli.output import say
from prep.report.options import ReportOptions


@with_flags(ReportOptions)
def report(
    out: Out,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="FILE", help="The page.  [default: OUT/report.html]")
    ] = None,
    **flags: Any,
) -> None:
    """Write one HTML page to choose thresholds with, which also shows copies, leaks and rejections."""
    from prep.report.page import write_report

    say(f"Wrote {write_report(out, output, progress=True, **flags)}")
