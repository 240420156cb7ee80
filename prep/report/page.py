"""The report as one HTML page. The template escapes every value, and only our own script may run."""

import base64
import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from prep.columns.sources import Column
from prep.columns.table import SampleTable
from prep.curate.copies import LOOK_COLUMNS, similarity
from prep.curate.options import SelectOptions
from prep.dataset.history import command, without_secrets
from prep.dataset.reader import Selection
from prep.errors import UsageError
from prep.manifest.rows import Rejection
from prep.media.store import Store
from prep.progress import Progress
from prep.report import picks
from prep.report.cards import Cards, readable
from prep.report.comparison import read_comparison
from prep.report.facts import counted, describe, token_fit
from prep.report.histograms import BUILT_COLUMNS, histograms
from prep.report.options import ReportOptions

_EXAMPLES = 3
_MOST_COLUMNS = 60
_GLIMPSED = 64
_MOST_BESIDE_THRESHOLDS = 600  # samples


def write_report(
    out: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    progress: bool = False,
    **flags: Any,
) -> str:
    """Write the page about `out`, and say where. The keywords are the flags of `prep report`."""
    options = ReportOptions(**flags)
    if output and not os.fspath(output).lower().endswith((".html", ".htm")):
        raise UsageError(f"--output is {os.fspath(output)!r}; it must name an .html file")
    reader = Selection(out)
    target = Store(output or reader.store.url("report.html"))
    if not output and target.exists("") and b"prep report</title>" not in target.read_range("", 0, 4096):
        raise UsageError(f"{target.root} is not a report of prep's: name another file with --output")
    templates = Environment(
        loader=PackageLoader("prep.report", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters |= {
        "count": "{:,}".format,
        "number": readable,
        "counted": counted,
        "public": without_secrets,
    }
    script = files("prep.report").joinpath("page.js").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    with closing(SampleTable(reader, Progress(progress))) as table:
        contents = _contents(table, options)
        page = templates.get_template("page.html").render(contents, script=script, script_digest=digest)
    target.write("", page.encode(errors="backslashreplace"))
    return target.root


def _contents(table: SampleTable, options: ReportOptions) -> dict[str, Any]:
    reader, info, where, most = table.reader, table.reader.info, options.where, options.samples
    comparison = options.compare and read_comparison(options.compare)
    similar = similarity(reader, options.similar, options.model)
    expressions = {"--where": where, "--sort": options.sort and picks.sort_order(options.sort)[0]}
    table.load([*BUILT_COLUMNS, *LOOK_COLUMNS])
    named = table.prepare({flag: text for flag, text in expressions.items() if text is not None})
    numbers, leaks = table.numbers_where(where), []
    alike: dict[str, Any] = {"similar": options.similar, "model": options.model}
    if options.not_in:
        steps = SelectOptions(where=where, not_in=options.not_in, dry_run=True, **alike)
        leaks = list(picks.leaks(table, steps, most // 2))

    # Reading every shard for the manifest's columns is not worth it where a few samples show none.
    columns = table.columns(manifest=table.manifest.are_at_hand() or bool(table.manifest.glimpse(_GLIMPSED)))
    added = [column for column in columns if column.source.prefix]
    scores = [one.name for one in added if getattr(one.source, "origin", {}).get("kind") == "score"]
    others = [one.name for one in added if one.name not in scores]
    spreads = histograms(table, numbers, scores, others[:_MOST_COLUMNS])
    charts, pool = picks.thresholds(spreads, numbers, min(12 * most, _MOST_BESIDE_THRESHOLDS), options.seed)
    shown = picks.picked(table, numbers, options.sort, most, options.seed)
    repeated, all_captions = picks.repeated_captions(table, numbers)
    root = without_secrets(reader.store.root)

    def select(**flags: Any) -> str:
        return command("select", [root, f"{root}-selected"], flags)

    noun = "clip" if table.loaded("SELECT max(duration) FROM samples").fetchone()[0] else "picture"
    return {
        "name": root.rpartition("/")[2],
        "noun": noun,
        "options": options,
        "total": len(reader),
        "matching": len(numbers),
        "facts": [*describe(info), *_annotations(table, columns)],
        "warnings": [*token_fit(info).warnings(info.recipe), *dict.fromkeys(table.progress.notes)],
        "reasons": sorted(info.counts.reasons.items(), key=lambda pair: -pair[1]),
        "examples": _examples(reader),
        "comparison": comparison,
        "thresholds": {
            "columns": charts,
            "total": len(numbers),
            "where": where,
            "command": select(),
            "noun": noun,
        },
        "pool": pool,
        "more_columns": len(others[_MOST_COLUMNS:]),
        "repeated": repeated,
        "all_captions": all_captions,
        "leaks": leaks,
        "not_in_command": select(where=where, not_in=[one.dataset for one in leaks], **alike),
        "copies": picks.groups_of_copies(table, numbers, similar, most),
        "dedup_command": select(where=where, dedup=True, **alike),
        "similar": similar,
        "picked": shown,
        "card": Cards(table, shown, [one.name for one in columns if one.name in scores or one in named]).of,
    }


def _annotations(table: SampleTable, columns: list[Column]) -> Iterator[tuple[str, str]]:
    for source in table.annotations:
        kind, model = source.origin.get("kind", ""), source.origin.get("model")
        whole = kind == "embedding" or any(column.source is source for column in columns)
        made_by = f", by {model}" if model else ""
        yield kind.capitalize(), ", ".join(source.fields) + made_by + " (unfinished)" * (not whole)


def _examples(reader: Selection) -> dict[str, list[Rejection]]:
    examples: dict[str, list[Rejection]] = defaultdict(list)
    wanted = sum(min(count, _EXAMPLES) for count in reader.info.counts.reasons.values())
    for rejection in reader.rejections():
        if len(examples[rejection.reason]) < _EXAMPLES:
            examples[rejection.reason].append(rejection)
            if not (wanted := wanted - 1):
                break
    return examples
