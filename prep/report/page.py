"""The report as one HTML page. The template escapes every value, and the page may run no script."""

from collections import defaultdict
from contextlib import closing

from jinja2 import Environment, PackageLoader, StrictUndefined

from prep.curate.table import SampleTable
from prep.dataset.reader import DatasetReader
from prep.manifest.rows import Rejection
from prep.report.facts import describe, token_fit
from prep.report.filmstrips import filmstrips
from prep.report.histograms import histograms

_EXAMPLES = 3


def render_page(reader: DatasetReader, *, samples: int, seed: int) -> str:
    info = reader.info
    templates = Environment(
        loader=PackageLoader("prep.report", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters |= {"count": "{:,}".format, "number": "{:.4g}".format}
    with closing(SampleTable(reader)) as table:
        return templates.get_template("page.html").render(
            name=reader.store.root.rpartition("/")[2],
            facts=[
                *describe(info),
                *(("Scores", one.origin["model"]) for one in table.annotations if one.prefix == "score"),
            ],
            warnings=token_fit(info).warnings(info.recipe),
            reasons=sorted(info.counts.reasons.items(), key=lambda pair: -pair[1]),
            examples=_examples(reader),
            histograms=list(histograms(table)),
            filmstrips=list(filmstrips(reader, table, samples, seed)),
            total=info.counts.samples,
            seed=seed,
        )


def _examples(reader: DatasetReader) -> dict[str, list[Rejection]]:
    examples: dict[str, list[Rejection]] = defaultdict(list)
    wanted = sum(min(count, _EXAMPLES) for count in reader.info.counts.reasons.values())
    for rejection in reader.rejections():
        if len(examples[rejection.reason]) < _EXAMPLES:
            examples[rejection.reason].append(rejection)
            if not (wanted := wanted - 1):
                break
    return examples
