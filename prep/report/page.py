"""The report as one HTML page. The template escapes every value, and the page may run no script."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing

from jinja2 import Environment, PackageLoader, StrictUndefined

from prep.curate.copies import LOOK_COLUMNS, similarity
from prep.curate.select import Location
from prep.curate.table import Column, SampleTable
from prep.dataset.reader import DatasetReader
from prep.errors import UsageError
from prep.manifest.rows import Rejection
from prep.media.store import Store
from prep.progress import Progress
from prep.report.facts import describe, token_fit
from prep.report.filmstrips import Filmstrips, readable
from prep.report.histograms import BUILT_COLUMNS, histograms
from prep.report.picks import groups_of_copies, picked, sort_order, worst

_EXAMPLES = 3
_MOST_COLUMNS = 60
_GLIMPSED = 64


def write_report(
    out: Location,
    output: Location | None = None,
    *,
    where: str | None = None,
    sort: str | None = None,
    similar: float | str | None = None,
    model: Location | None = None,
    samples: int = 24,
    seed: int = 0,
    progress: bool = False,
) -> str:
    """Write the page about the dataset `out`, and say where. The keywords are the flags of `prep report`."""
    if output and not os.fspath(output).lower().endswith((".html", ".htm")):
        raise UsageError(f"--output is {os.fspath(output)!r}; it must name an .html file")
    if not 0 <= samples <= 1000:
        raise UsageError(f"--samples is {samples}; it must be from 0 to 1000")
    reader = DatasetReader(out)
    target, info = Store(output or reader.store.url("report.html")), reader.info
    if not output and target.exists("") and b"prep report</title>" not in target.read_range("", 0, 4096):
        raise UsageError(f"{target.root} is not a report of prep's: name another file with --output")
    alike = similarity(reader, similar, None if model is None else os.fspath(model))
    templates = Environment(
        loader=PackageLoader("prep.report", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters |= {"count": "{:,}".format, "number": readable}

    with closing(SampleTable(reader, Progress(progress))) as table:
        expressions = {"--where": where, "--sort": sort and sort_order(sort)[0]}
        table.load([*BUILT_COLUMNS, *LOOK_COLUMNS])
        named = table.prepare({flag: text for flag, text in expressions.items() if text is not None})
        numbers = table.numbers_where(where)
        # Reading every shard for the manifest's columns is not worth it where a few samples show none.
        columns = table.columns(
            manifest=table.manifest.are_at_hand() or bool(table.manifest.glimpse(_GLIMPSED))
        )
        added = [column for column in columns if column.source.prefix]
        table.load(column.name for column in added[:_MOST_COLUMNS])
        scores = [one.name for one in added if getattr(one.source, "origin", {}).get("kind") == "score"]
        shown = picked(table, numbers, sort, samples, seed)
        strips = Filmstrips(table, shown, [one.name for one in columns if one.name in scores or one in named])
        page = templates.get_template("page.html").render(
            name=reader.store.root.rpartition("/")[2],
            facts=[*describe(info), *_annotations(table, columns)],
            warnings=[*token_fit(info).warnings(info.recipe), *table.progress.notes],
            reasons=sorted(info.counts.reasons.items(), key=lambda pair: -pair[1]),
            examples=_examples(reader),
            histograms=list(histograms(table, None if where is None else numbers, added[:_MOST_COLUMNS])),
            more_columns=len(added[_MOST_COLUMNS:]),
            worst=list(worst(table, numbers, scores, samples)),
            copies=groups_of_copies(table, numbers, alike, samples),
            picked=shown,
            filmstrip=strips.of,
            matching=len(numbers),
            total=len(reader),
            where=where,
            sort=sort,
            similar=alike,
            seed=seed,
        )
    target.write("", page.encode(errors="backslashreplace"))
    return target.root


def _annotations(table: SampleTable, columns: list[Column]) -> Iterator[tuple[str, str]]:
    for source in table.annotations:
        kind, model = source.origin.get("kind", ""), source.origin.get("model")
        whole = kind == "embedding" or any(column.source is source for column in columns)
        made_by = f", by {model}" if model else ""
        yield kind.capitalize(), ", ".join(source.fields) + made_by + " (unfinished)" * (not whole)


def _examples(reader: DatasetReader) -> dict[str, list[Rejection]]:
    examples: dict[str, list[Rejection]] = defaultdict(list)
    wanted = sum(min(count, _EXAMPLES) for count in reader.info.counts.reasons.values())
    for rejection in reader.rejections():
        if len(examples[rejection.reason]) < _EXAMPLES:
            examples[rejection.reason].append(rejection)
            if not (wanted := wanted - 1):
                break
    return examples
