"""Which samples `prep select` keeps."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from prep.curate.duplicates import Looks, find_copies
from prep.curate.sides import held_out
from prep.curate.table import SampleTable
from prep.dataset.reader import DatasetReader
from prep.errors import UsageError, require_choice


@dataclass(frozen=True)
class Selection:
    where: str | None = None
    dedup: bool = False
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

    def given(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None and value is not False}


def choose(
    reader: DatasetReader, table: SampleTable, selection: Selection
) -> tuple[np.ndarray, dict[str, int]]:
    """The rising numbers of the kept samples, and how many each step dropped.

    Copies go before the split, so that none is on both sides of it.
    """
    numbers = table.numbers_where(selection.where)
    dropped = {"--where": table.query("SELECT count(*) FROM samples").fetchone()[0] - len(numbers)}
    if selection.dedup and len(numbers):
        before, numbers = len(numbers), _without_copies(table, numbers)
        dropped["--dedup"] = before - len(numbers)
    if selection.split:
        in_val = held_out(reader, table, selection.val_share or 0.1, selection.seed or 0)[numbers]
        before, numbers = len(numbers), numbers[in_val == (selection.split == "val")]
        dropped["--split"] = before - len(numbers)
    return numbers, {step: count for step, count in dropped.items() if count}


def _without_copies(table: SampleTable, numbers: np.ndarray) -> np.ndarray:
    """Of each group of copies the one with the most pixels stays, and of those the first."""
    columns = table.query("SELECT width * height AS area, brightness, duration FROM samples").fetchnumpy()
    digits = b"".join(bytes.fromhex("".join(batch[0].to_pylist())) for batch in table.batches("phash"))
    looks = Looks(np.frombuffer(digits, np.uint64).reshape(-1, 4), columns["brightness"], columns["duration"])
    best_first = numbers[np.argsort(-columns["area"][numbers], kind="stable")]
    return np.sort(best_first[np.unique(find_copies(looks.take(best_first)))])
