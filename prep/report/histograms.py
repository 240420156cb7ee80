"""How a dataset's samples spread over each column, in bins whose edges are the thresholds to choose from."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from prep.columns.table import SampleTable, quoted
from prep.report.cards import readable

NO_BIN = 255  # of a sample without a value
_MOST_BINS = 100
_FEW_NUMBERS = 24  # which get a bar each
_MOST_TEXTS = 12
_LONGEST_TEXT = 300

BUILT_COLUMNS = ("duration", "width", "height", "fps", "captions", "tokens", "motion", "brightness")
_BUILT = {
    "motion": "motion",
    "brightness": "brightness",
    "duration (seconds)": "duration",
    "short side (pixels)": "least(width, height)",
    "aspect (width / height)": "width / height",
    "frame rate": "fps",
    "captions": "captions",
    "tokens in the first caption": "tokens",
}


class Histogram(NamedTuple):
    """Of numbers, bin `n` begins at `literals[n]`, and the outer ones are open. Of texts, it equals that."""

    title: str
    sql: str
    ordered: bool
    labels: list[str]
    literals: list[str]  # SQL
    counts: list[int]  # Texts that are not among the commonest have a last bin.
    missing: int
    note: str
    values: np.ndarray  # of each sample: the number, or the text's bin; NaN where there is none
    edges: np.ndarray
    spelled: Callable[[float], str] = readable

    def bins(self, places: np.ndarray) -> list[int]:
        return _bins(self.values[places], self.edges).tolist()


def histograms(
    table: SampleTable, numbers: np.ndarray, scores: list[str], others: list[str]
) -> Iterator[Histogram]:
    """Of these columns and the build's measures, over these samples. A column with one value has none."""
    table.load([*BUILT_COLUMNS, *scores, *others])
    for name in [*scores, None, *others]:
        if name is None:
            yield from filter(None, (_of_numbers(table, numbers, *one) for one in _BUILT.items()))
        elif found := _of_column(table, numbers, name):
            yield found


def _of_column(table: SampleTable, numbers: np.ndarray, name: str) -> Histogram | None:
    kind = table.type_of("the column", cell := _plain(table, name))
    if kind.endswith("]"):
        return _of_numbers(table, numbers, f"{name} (items)", f"len({cell})")
    if kind.startswith(("DATE", "TIMESTAMP")):
        return _of_numbers(table, numbers, name, cell if kind == "DATE" else f"{cell}::DATE")
    if kind.startswith(("FLOAT", "DOUBLE", "DECIMAL")) or kind.endswith(("INT", "INTEGER")):
        return _of_numbers(table, numbers, name, cell)
    return _of_texts(table, numbers, name, cell if kind == "VARCHAR" else f"{cell}::VARCHAR")


def _plain(table: SampleTable, name: str) -> str:
    """The name as people would type it."""
    is_word = name.isascii() and name.isidentifier()
    keywords = (
        "SELECT count(*) FROM duckdb_keywords() WHERE keyword_name = ? AND keyword_category <> 'unreserved'"
    )
    return name if is_word and not table.loaded(keywords, name.lower()).fetchone()[0] else quoted(name)


def _of_numbers(table: SampleTable, numbers: np.ndarray, title: str, sql: str) -> Histogram | None:
    kind, values = table.type_of("the column", sql), table.ranks("the column", sql)[numbers]
    values /= 86400 if kind == "DATE" else 1
    known = np.sort(values[abs(values) < 1e300])
    if not len(known) or known[0] == known[-1]:
        return None
    exact = np.float32 if kind == "FLOAT" else np.float64  # SQL compares in the column's precision.
    edges = np.unique(_edges(known).astype(exact))
    spelled: Callable[[float], str] = _day if kind == "DATE" else readable
    literals = [f"'{_day(edge)}'" if kind == "DATE" else str(edge).removesuffix(".0") for edge in edges]
    labels, note = list(map(spelled, edges.tolist())), f"median {spelled(known[len(known) // 2])}"
    counts = np.bincount(_bins(values, edges), minlength=NO_BIN + 1).tolist()
    return Histogram(
        title, sql, True, labels, literals, counts[: len(edges)], counts[-1], note, values, edges, spelled
    )


def _day(number: float) -> str:
    return str(np.datetime64(int(number), "D"))


def _edges(known: np.ndarray) -> np.ndarray:
    """Round numbers across these rising values. One two-hour film must not squeeze all clips into one bar."""
    distinct = known[np.append(True, known[1:] != known[:-1])]
    if len(distinct) <= _FEW_NUMBERS:
        return distinct
    low, median, high = known[len(known) // 500], known[len(known) // 2], known[-1 - len(known) // 200]
    if low == high:
        low, high = distinct[0], distinct[-1]
    whole = bool((distinct % 1 == 0).all())
    if low >= 0 and 0 < median - low < (high - low) / 30:  # as counts of views are
        edges = np.geomspace(max(low, median / 100, whole), high, _MOST_BINS // 2)
        edges = np.array([float(f"{edge:.2g}") for edge in (edges.round() if whole else edges)])
        return np.append(known[0], edges[edges > known[0]])
    least = max((high - low) / (_MOST_BINS - 2), whole, abs(high) * 1e-12, 1e-300)
    power = 10.0 ** math.floor(math.log10(least))
    width = next(step * power for step in (1, 2, 5, 10) if step * power >= least)
    steps = range(math.floor(low / width), math.floor(high / width) + 1)
    return np.array([float(f"{step * width:.14g}") for step in steps])


def _of_texts(table: SampleTable, numbers: np.ndarray, title: str, sql: str) -> Histogram | None:
    counted = (
        f"SELECT {sql} AS x, count(*) AS n FROM {table.subset(numbers)} GROUP BY 1 HAVING {sql} NOT NULL"
    )
    commonest = table.loaded(
        f"SELECT x, n, count(*) OVER () FROM ({counted}) ORDER BY 2 DESC, 1 LIMIT {_MOST_TEXTS}"
    ).fetchall()
    if len(commonest) < 2:
        return None
    texts = [text for text, _, _ in commonest if len(text) <= _LONGEST_TEXT and text.isprintable()]
    if not texts or (commonest[0][1] == 1 and commonest[0][2] > _MOST_TEXTS):
        return _of_numbers(table, numbers, f"{title} (characters)", f"len({sql})")
    literals = ["'{}'".format(text.replace("'", "''")) for text in texts]
    cases = " ".join(f"WHEN {sql} = {literal} THEN {place}" for place, literal in enumerate(literals))
    values = table.ranks("the column", f"CASE {cases} WHEN {sql} NOT NULL THEN {len(texts)} END")[numbers]
    edges, note = np.arange(len(texts) + 1), f"{commonest[0][2]:,} values"
    counts = np.bincount(_bins(values, edges), minlength=NO_BIN + 1).tolist()
    return Histogram(
        title, sql, False, texts, literals, counts[: len(edges)], counts[-1], note, values, edges
    )


def _bins(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), NO_BIN, edges[1:].searchsorted(values, "right"))
