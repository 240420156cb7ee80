"""How a dataset's samples spread over each column."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from prep.curate.table import Column, SampleTable, quoted

_MOST_BINS = 24
_MOST_VALUES = 6

# A title, the SQL for it, and the narrowest bin that makes sense.
_MEASURES = (
    ("Duration (seconds)", "duration", 0.1),
    ("Resolution (short side, pixels)", "least(width, height)", 1),
    ("Aspect (width / height)", "width / height", 0.05),
    ("Frame rate", "fps", 1),
    ("Captions", "captions", 1),
    ("Token length", "tokens", 1),
    ("Motion", "motion", 0.001),
    ("Brightness", "brightness", 0.01),
)
BUILT_COLUMNS = ("duration", "width", "height", "fps", "captions", "tokens", "motion", "brightness")


class Histogram(NamedTuple):
    title: str
    edges: list[float]
    counts: list[int]
    median: float
    open_ended: bool  # the last bin also holds all that is beyond it


class Commonest(NamedTuple):
    title: str
    values: list[str]
    counts: list[int]
    distinct: int


def histograms(
    table: SampleTable, numbers: np.ndarray | None, columns: list[Column]
) -> Iterator[Histogram | Commonest]:
    """Of the build's measures and these columns, over the samples with these numbers, or over all."""
    table.load([*BUILT_COLUMNS, *(column.name for column in columns)])
    rows = "samples" if numbers is None else table.subset(numbers)
    found: list[Histogram | Commonest | None] = [_spread(table, rows, *measure) for measure in _MEASURES]
    for name in (column.name for column in columns):
        kind = table.type_of("the column", cell := quoted(name))
        if kind.endswith("]"):
            found.append(_spread(table, rows, f"{name} (items)", f"len({cell})", 1))
        elif kind.startswith(("DATE", "TIMESTAMP")):
            found.append(_spread(table, rows, f"{name} (year)", f"year({cell})", 1))
        elif kind.startswith(("FLOAT", "DOUBLE", "DECIMAL")) or kind.endswith(("INT", "INTEGER")):
            found.append(_spread(table, rows, name, cell, 1 if "INT" in kind else 0))
        elif (
            (common := _commonest(table, rows, name))
            and common.distinct > _MOST_VALUES
            and common.counts[0] == 1
        ):
            found.append(_spread(table, rows, f"{name} (characters)", f"len({cell}::VARCHAR)", 1))
        else:
            found.append(common)
    return filter(None, found)


def _spread(table: SampleTable, rows: str, title: str, measure: str, narrowest: float) -> Histogram | None:
    known = f"FROM (SELECT ({measure})::DOUBLE AS x FROM {rows}) WHERE abs(x) < 1e300"
    # One two-hour film must not squeeze a million short clips into one bar.
    (marks,) = table.loaded(f"SELECT quantile_disc(x, [0, 0.5, 0.995, 1]) {known}").fetchone()
    if marks is None:
        return None
    low, median, high, highest = marks
    width = _round_up(max((high - low) / (_MOST_BINS - 1), narrowest, abs(high) * 1e-6, 1e-12))
    first, last = (math.floor(value / width + 1e-9) for value in (low, high))
    bins = f"SELECT least(floor(x / ? + 1e-9), ?)::BIGINT, count(*) {known} GROUP BY 1"
    counts = dict(table.loaded(bins, width, last).fetchall())
    edges = [number * width for number in range(first, last + 2)]
    return Histogram(
        title, edges, [counts.get(n, 0) for n in range(first, last + 1)], median, highest >= edges[-1]
    )


def _commonest(table: SampleTable, rows: str, name: str) -> Commonest | None:
    cells = f"SELECT {quoted(name)}::VARCHAR AS x FROM {rows}"
    counted = f"SELECT x, count(*) AS n FROM ({cells}) WHERE x IS NOT NULL GROUP BY 1"
    sql = f"SELECT x, n, count(*) OVER () FROM ({counted}) ORDER BY 2 DESC, 1 LIMIT {_MOST_VALUES}"
    if not (found := table.loaded(sql).fetchall()):
        return None
    return Commonest(name, [one[0] for one in found], [one[1] for one in found], found[0][2])


def _round_up(width: float) -> float:
    power = 10.0 ** math.floor(math.log10(width))
    return next(step * power for step in (1, 2, 5, 10) if step * power >= width)
