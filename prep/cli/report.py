"""`prep report`."""

from typing import Annotated

from typer import Option

from prep.cli.inspect import Out
from prep.cli.output import say
from prep.cli.select import Model, Similar, Where


def report(
    out: Out,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="FILE", help="The page.  [default: OUT/report.html]")
    ] = None,
    where: Where = None,
    sort: Annotated[
        str | None, Option(metavar="SQL", help='Show the lowest first, or as in "score desc" the highest.')
    ] = None,
    similar: Similar = None,
    model: Model = None,
    samples: Annotated[int, Option(min=0, max=1000, metavar="N", help="Filmstrips to show.")] = 24,
    seed: Annotated[int, Option(metavar="N", help="Chooses the filmstrips.")] = 0,
) -> None:
    """Write one HTML page with counts, rejections, histograms, the worst samples, copies and filmstrips."""
    from prep.report.page import write_report

    page = write_report(
        out,
        output,
        where=where,
        sort=sort,
        similar=similar,
        model=model,
        samples=samples,
        seed=seed,
        progress=True,
    )
    say(f"Wrote {page}")
