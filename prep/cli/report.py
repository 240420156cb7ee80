"""`prep report`."""

from typing import Annotated

from typer import Option

from prep.cli.inspect import Out
from prep.cli.output import say
from prep.errors import UsageError


def report(
    out: Out,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="FILE", help="The page.  [default: OUT/report.html]")
    ] = None,
    samples: Annotated[int, Option(min=0, max=1000, metavar="N", help="Filmstrips to show.")] = 24,
    seed: Annotated[int, Option(metavar="N", help="Chooses the filmstrips.")] = 0,
) -> None:
    """Write one HTML page with counts, rejections, histograms and filmstrips."""
    from prep.dataset.reader import DatasetReader
    from prep.media.store import Store
    from prep.report.page import render_page

    if output and not output.lower().endswith((".html", ".htm")):
        raise UsageError(f"--output is {output!r}; it must name an .html file")
    reader = DatasetReader(out)
    target = Store(output or reader.store.url("report.html"))
    if not output and target.exists("") and b"prep report</title>" not in target.read_range("", 0, 4096):
        raise UsageError(f"{target.root} is not a report of prep's: name another file with --output")
    target.write("", render_page(reader, samples=samples, seed=seed).encode(errors="backslashreplace"))
    say(f"Wrote {target.root}")
