"""How a dataset's samples spread over each measure."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from prep.curate.table import SampleTable

_MOST_BINS = 24

# A title, the SQL for it, and the narrowest bin that makes sense.
_MEASURES = (
    ("Duration (seconds)", "duration", 0.1),
    ("Resolution (short side, pixels)", "least(width, height)", 1),
    ("Token length", "tokens", 1),
    ("Motion", "motion", 0.001),
    ("Brightness", "brightness", 0.01),
    ("Score", "score", 0.001),
)


class Histogram(NamedTuple):
    title: str
    edges: list[float]
    counts: list[int]
    median: float
    open_ended: bool  # the last bin also holds all that is beyond it


def histograms(table: SampleTable) -> Iterator[Histogram]:
    for title, measure, narrowest in _MEASURES:
        if measure == "score" and "score" not in [one.name for one in table.columns(manifest=False)]:
            continue
        known = f"FROM samples WHERE isfinite({measure})"
        # One two-hour film must not squeeze a million short clips into one bar.
        (marks,) = table.query(f"SELECT quantile_disc({measure}, [0, 0.5, 0.995, 1]) {known}").fetchone()
        if marks is None:
            continue
        low, median, high, highest = marks
        width = _round_up(max((high - low) / (_MOST_BINS - 1), narrowest))
        first, last = (math.floor(value / width + 1e-9) for value in (low, high))
        bins = f"SELECT least(floor({measure} / ? + 1e-9), ?)::BIGINT, count(*) {known} GROUP BY 1"
        counts = dict(table.query(bins, width, last).fetchall())
        edges = [number * width for number in range(first, last + 2)]
        yield Histogram(
            title, edges, [counts.get(n, 0) for n in range(first, last + 1)], median, highest >= edges[-1]
        )


def _round_up(width: float) -> float:
    power = 10.0 ** math.floor(math.log10(width))
    return next(step * power for step in (1, 2, 5, 10) if step * power >= width)
