"""Which samples the report shows."""

import random
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from prep.curate.copies import Similarity, copies_within
from prep.curate.table import SampleTable, quoted

_IN_A_ROW = 4
_MOST_GROUPS = 4
_MOST_COMPARED = 200_000  # samples, which take seconds


class Group(NamedTuple):
    size: int
    members: list[tuple[int, str]]  # the one that is kept and some copies, each with how it matches


class Copies(NamedTuple):
    compared: int
    dropped: int
    groups: int
    largest: list[Group]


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


def worst(
    table: SampleTable, numbers: np.ndarray, scores: list[str], most: int
) -> Iterator[tuple[str, list[tuple[int, float]]]]:
    """For each measure, the lowest samples and their values."""
    for name in [*scores, "brightness", *["motion"] * (table.reader.recipe.frames != 1)]:
        values = table.ranks("--sort", quoted(name))[numbers]
        lowest = np.argsort(values, kind="stable")[: min(most, _IN_A_ROW)]
        if found := [(int(numbers[at]), float(values[at])) for at in lowest if not np.isnan(values[at])]:
            yield name, found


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
                members.append((copy, f"{measure} bits apart" if by == "hash" else f"cosine {measure:.3f}"))
        largest.append(Group(int(sizes[at]) + 1, members[:_IN_A_ROW]))
    return Copies(len(compared), int(sizes.sum()), len(sizes), largest)
