"""Which samples the report shows."""

import random
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from prep.columns.captions import own_captions
from prep.columns.table import SampleTable
from prep.curate.choose import Sieve
from prep.curate.copies import Similarity, copies_within
from prep.curate.options import SelectOptions
from prep.dataset.reader import Selection, ahead
from prep.media.store import Store
from prep.report.cards import Card, Cards
from prep.report.histograms import Histogram

_IN_A_ROW = 4
_MOST_GROUPS = 6
_MOST_COMPARED = 20_000  # samples, which take a minute at worst
_MOST_REPEATED = 10
_MOST_READ = 1 << 30  # bytes of shards, for the captions after each sample's first
_FORESEEN = 4000  # samples whose bins the page holds, to count what several thresholds keep together
_TAILS = np.array([0, 0.01, 0.05, 0.001, 0.02, 0.1, 0.005, 0.002, 0.035, 0.075])


class Group(NamedTuple):
    size: int
    members: list[tuple[int, str]]  # the one that is kept and some copies, each with how it matches


class Copies(NamedTuple):
    compared: int
    dropped: int
    groups: int
    largest: list[Group]


class Leaks(NamedTuple):
    dataset: str
    counts: dict[str, int]  # by what they match
    pairs: list[tuple[int, Card, str]]  # our sample, theirs, and how they match


class Repeated(NamedTuple):
    text: str
    samples: int
    examples: list[int]


def sort_order(sort: str) -> tuple[str, int]:
    """The expression, and -1 when the highest come first."""
    match = re.fullmatch(r"(.*)\s(?:asc|(desc))\s*", sort, re.IGNORECASE | re.DOTALL)
    return (match[1], -1 if match[2] else 1) if match else (sort, 1)


def picked(table: SampleTable, numbers: np.ndarray, sort: str | None, count: int, seed: int) -> list[int]:
    if sort is None:
        return numbers[
            sorted(random.Random(seed).sample(range(len(numbers)), min(count, len(numbers))))
        ].tolist()
    expression, direction = sort_order(sort)
    ranks = direction * table.ranks("--sort", expression)[numbers]
    return numbers[np.argsort(ranks, kind="stable")[:count]].tolist()


def thresholds(
    histograms: Iterable[Histogram], numbers: np.ndarray, most: int, seed: int
) -> tuple[list[dict[str, Any]], list[int]]:
    """What the page's script needs of each column, and the samples that it may show beside a threshold.

    Half of those are drawn at random. The others come from the columns' ends, where thresholds are put.
    """
    drawn = np.array(random.Random(seed).sample(range(len(numbers)), min(_FORESEEN, len(numbers))), int)
    columns, ends = list[dict[str, Any]](), []
    for one in histograms:
        ends.append(_ends(one))
        places = np.concatenate([drawn[:most], ends[-1]])
        known = dict(
            zip(numbers[places].tolist(), zip(one.values[places], one.bins(places), strict=True), strict=True)
        )
        fields = {key: value for key, value in one._asdict().items() if key not in ("values", "edges")}
        columns.append(fields | {"drawn": bytes(one.bins(drawn)).hex(), "known": known})
    in_turn = [int(own[turn]) for turn in range(4 * len(_TAILS)) for own in ends if turn < len(own)]
    chosen = [*dict.fromkeys([*drawn[: most // 2].tolist(), *in_turn, *drawn[:most].tolist()])][:most]
    pool = sorted(numbers[chosen].tolist())
    for column in columns:
        known, spelled = column.pop("known"), column.pop("spelled")
        shown = sorted((*known[n], n) for n in pool if n in known and not np.isnan(known[n][0]))
        column["shown"] = [[n, at, spelled(value)] for value, at, n in shown]
    return columns, pool


def _ends(histogram: Histogram) -> np.ndarray:
    """Places of samples with the lowest and highest numbers, or of a few with each text."""
    order = np.argsort(histogram.values, kind="stable")[: sum(histogram.counts)]
    if not histogram.ordered:
        starts = np.cumsum([0, *histogram.counts[:-1]])
        return order[(starts + np.arange(3)[:, None]).ravel().clip(max=len(order) - 1)]
    ranks = np.insert(_TAILS * len(order), 1, [1, 2]).astype(int).clip(max=len(order) - 1)
    return order[np.stack([ranks, -1 - ranks], axis=1).ravel()]


def repeated_captions(table: SampleTable, numbers: np.ndarray) -> tuple[list[Repeated], bool]:
    """The commonest of those that several samples have, and whether more than first captions were counted."""
    reader = table.reader.only(numbers)
    table.load(["caption", "captions"])
    rows = table.subset(numbers)
    (most,) = table.loaded(f"SELECT coalesce(max(captions), 0) FROM {rows}").fetchone()
    if most > 1 and sum(shard.bytes for shard in reader.shards) <= _MOST_READ:
        counts, examples = Counter[str](), defaultdict[str, list[int]](list)
        shards = ahead(reader, lambda shard: own_captions(reader, shard), reader.shards)
        for number, own in zip(numbers.tolist(), (one for shard in shards for one in shard), strict=True):
            for text in dict.fromkeys(caption.text for caption in own):
                counts[text] += 1
                examples[text] += [number] * (counts[text] <= _IN_A_ROW)
        found = [(text, count, examples[text]) for text, count in counts.most_common(_MOST_REPEATED)]
        return [Repeated(*one) for one in found if one[1] > 1], True
    commonest = f"SELECT caption, count(*) AS n FROM {rows} WHERE captions > 0 GROUP BY 1 HAVING n > 1"
    found = table.loaded(
        f"SELECT caption, n, min(number, {_IN_A_ROW}) FROM {rows}"
        f" JOIN ({commonest} ORDER BY 2 DESC, 1 LIMIT {_MOST_REPEATED}) USING (caption)"
        " GROUP BY 1, 2 ORDER BY 2 DESC, 1"
    ).fetchall()
    return [Repeated(*one) for one in found], most <= 1


def leaks(table: SampleTable, options: SelectOptions, most: int) -> Iterator[Leaks]:
    """What `prep select --not-in` would drop, from the least sure matches to the surest."""
    with ExitStack() as stack:
        scratch = Store(stack.enter_context(tempfile.TemporaryDirectory(prefix="prep-")))
        pairs = Sieve(table, options, scratch, stack).pairs
    for other in map(Selection, options.others):
        own = pairs.filter(pc.field("dataset") == other.store.root)
        own = own.sort_by([("cosine", "ascending"), ("distance", "descending")])
        rows = own.take(np.linspace(0, len(own) - 1, min(most, len(own))).astype(int)).to_pylist()
        ours, counts = _numbers(table, [row["key"] for row in rows]), own["by"].value_counts().to_pylist()
        with closing(SampleTable(other, keep=False)) as their_table:
            theirs, cards = _numbers(their_table, [row["match"] for row in rows]), Cards(their_table, [], [])
            shown = [
                (ours[row["key"]], cards.of(theirs[row["match"]], 4), _remark(row["by"], row["cosine"]))
                for row in rows
            ]
        yield Leaks(other.store.root, {_remark(one["values"]): one["counts"] for one in counts}, shown)


def _numbers(table: SampleTable, keys: list[str]) -> dict[str, int]:
    table.load(["key"])
    return dict(table.loaded("SELECT key, number FROM samples WHERE key IN ?::VARCHAR[]", keys).fetchall())


def _remark(by: str, cosine: float | None = None) -> str:
    if by == "embedding":
        return "near embedding" if cosine is None else f"cosine {cosine:.3f}"
    return {"source": "same source", "media": "same file", "hash": "same picture"}[by]


def groups_of_copies(
    table: SampleTable, numbers: np.ndarray, similar: Similarity | None, most: int
) -> Copies:
    """What `prep select --dedup` would find."""
    found = copies_within(table, compared := numbers[:_MOST_COMPARED], similar)
    originals, sizes = np.unique(np.concatenate([one.matches for one in found]), return_counts=True)
    largest = []
    for at in np.argsort(-sizes, kind="stable")[: min(most, _MOST_GROUPS)]:
        members = [(int(originals[at]), "kept")]
        for by, copies, _, measures in (one.only(one.matches == originals[at]) for one in found):
            for copy, measure in zip(copies[:_IN_A_ROW].tolist(), measures, strict=False):
                members.append((copy, _remark(by, measure)))
        largest.append(Group(int(sizes[at]) + 1, members[:_IN_A_ROW]))
    return Copies(len(compared), int(sizes.sum()), len(sizes), largest)
