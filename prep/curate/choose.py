"""Which samples `prep select` keeps."""

import os
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from prep.curate.copies import Matches, copies_in, copies_within, no_pairs, pairs, similarity
from prep.curate.keys import Keys, listed
from prep.curate.sides import held_out
from prep.curate.table import SampleTable
from prep.dataset.annotations import find_embeddings
from prep.dataset.reader import DatasetReader
from prep.errors import UsageError, require_choice


@dataclass(frozen=True)
class Selection:
    """The steps, in the order in which they run."""

    keys: Keys | None = None
    where: str | None = None
    not_in: tuple[str, ...] = ()
    dedup: bool = False
    similar: float | str | None = None
    model: str | None = None
    cap: int | None = None
    per: str | None = None
    top: float | None = None
    by: str | None = None
    split: str | None = None
    val_share: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.split is not None:
            require_choice("split", self.split, ("train", "val"))
        elif self.val_share is not None or self.seed is not None:
            raise UsageError("--val-share and --seed need --split train or --split val")
        if self.val_share is not None and not 0 < self.val_share < 1:
            raise UsageError(f"--val-share is {self.val_share:g}; it must be between 0 and 1")
        if self.top is not None and not 0 < self.top <= 1:
            raise UsageError(f"--top is {self.top:g}; it must be a share above 0 and up to 1, such as 0.3")
        if self.top is not None and self.by is None:
            raise UsageError("--top needs --by, to say what ranks the samples")
        if self.by is not None and self.top is None and self.cap is None and not self.dedup:
            raise UsageError("--by ranks the samples for --top, --cap or --dedup, and none of them is given")
        if (self.cap is None) != (self.per is None):
            raise UsageError("--cap and --per go together, as in --cap 100 --per label")
        if self.cap is not None and self.cap < 1:
            raise UsageError(f"--cap is {self.cap}; it must be at least 1")
        if self.similar is not None and not (self.dedup or self.not_in):
            raise UsageError("--similar needs --dedup or --not-in")


class Sieve:
    """Copies go before the split, so that none is on both sides of it."""

    def __init__(self, table: SampleTable, selection: Selection) -> None:
        self.numbers = np.arange(len(table.reader))  # rising
        self.dropped: dict[str, int] = {}  # by each step
        self.pairs = no_pairs()
        self._table = table

        # All that can be wrong with the options is found before the steps that take long.
        similar = similarity(table.reader, selection.similar, selection.model)
        others = [DatasetReader(location) for location in selection.not_in]
        for other in others if similar else ():
            find_embeddings(other, similar and similar.model)
        expressions = {"--where": selection.where, "--per": selection.per, "--by": selection.by}
        table.prepare({flag: text for flag, text in expressions.items() if text is not None})
        self.record = _record(selection) | (
            {"similar": similar.cosine, "model": similar.model} if similar else {}
        )

        if selection.keys is not None:
            self._keep("--keys", listed(table, selection.keys))
        if selection.where is not None:
            holds = np.isin(self.numbers, table.numbers_where(selection.where), kind="table")
            self._keep("--where", self.numbers[holds])
        for other in others:
            with closing(SampleTable(other, table.progress)) as theirs:
                self._drop("--not-in", theirs, copies_in(theirs, table, self.numbers, similar))
        if selection.dedup:
            self._drop("--dedup", table, copies_within(table, self._best_first(selection.by), similar))
        if selection.cap is not None and selection.per is not None:
            ranked = self._best_first(selection.by)
            self._keep(
                "--cap", ranked[_within_cap(table.groups("--per", selection.per)[ranked], selection.cap)]
            )
        if selection.top is not None:
            self._keep(
                "--top", self._best_first(selection.by)[: max(round(selection.top * len(self.numbers)), 1)]
            )
        if selection.split:
            in_val = held_out(table, self.numbers, selection.val_share or 0.1, selection.seed or 0)
            self._keep("--split", self.numbers[in_val == (selection.split == "val")])

    def _best_first(self, by: str | None) -> np.ndarray:
        """Of equals the earlier sample comes first, and those without a value come last."""
        if by is None:
            return self.numbers
        return self.numbers[np.argsort(-self._table.ranks("--by", by)[self.numbers], kind="stable")]

    def _keep(self, step: str, numbers: np.ndarray) -> None:
        self.dropped[step] = self.dropped.get(step, 0) + len(self.numbers) - len(numbers)
        self.numbers = np.sort(numbers)

    def _drop(self, step: str, other: SampleTable, found: list[Matches]) -> None:
        self.pairs = pa.concat_tables([self.pairs, pairs(step, self._table, other, found)])
        gone = np.concatenate([one.numbers for one in found])
        self._keep(step, np.delete(self.numbers, self.numbers.searchsorted(gone)))


def _within_cap(groups: np.ndarray, cap: int) -> np.ndarray:
    """Whether each is among the first `cap` of its group."""
    order = np.argsort(groups, kind="stable")
    groups, within = groups[order], np.ones(len(order), bool)
    within[order[cap:]] = groups[cap:] != groups[:-cap]
    return within


def _record(selection: Selection) -> dict[str, Any]:
    """The options that were given, for `dataset.json`."""
    given = {key: value for key, value in vars(selection).items() if value is not None and value is not False}
    if "keys" in given:
        given["keys"] = os.fspath(given["keys"]) if isinstance(given["keys"], str | os.PathLike) else "a list"
    if not given["not_in"]:
        del given["not_in"]
    return given
