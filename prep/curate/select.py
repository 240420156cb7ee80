"""`select_dataset`, which is `prep select`."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import pyarrow as pa

from prep.curate.choose import Selection, Sieve
from prep.curate.copying import Copy, write_copy
from prep.curate.keys import Keys
from prep.curate.table import SampleTable
from prep.dataset.info import DatasetInfo
from prep.dataset.lock import require_own_folder
from prep.dataset.reader import DatasetReader
from prep.errors import PrepError, UsageError
from prep.media.locations import absolute
from prep.media.store import Store
from prep.progress import Progress
from prep.text.pretrained import load_pretrained

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class SelectResult:
    dataset: DatasetInfo | None  # what the new dataset.json holds; None after a dry run
    kept: int
    dropped: dict[str, int]  # by each step, in their order
    pairs: pa.Table  # each sample that was dropped as a copy, and its match
    notes: tuple[str, ...]  # what the command would print beside its summary


def select_dataset(
    out: Location,
    new: Location | None = None,
    *,
    keys: Keys | None = None,
    where: str | None = None,
    not_in: Location | Sequence[Location] = (),
    dedup: bool = False,
    similar: float | str | None = None,
    model: Location | None = None,
    cap: int | None = None,
    per: str | None = None,
    top: float | None = None,
    by: str | None = None,
    split: str | None = None,
    val_share: float | None = None,
    seed: int | None = None,
    dry_run: bool = False,
    progress: bool = False,
) -> SelectResult:
    """Copy some samples of the dataset `out` into `new`. The keywords are the flags of `prep select`."""
    others = tuple(map(absolute, [not_in] if isinstance(not_in, str | os.PathLike) else not_in))
    named = None if model is None else os.fspath(model)
    selection = Selection(
        keys, where, others, dedup, similar, named, cap, per, top, by, split, val_share, seed
    )
    reader, shown, info = DatasetReader(out), Progress(progress), None
    if new is not None:
        require_own_folder(Store(new), "select")
    elif not dry_run:
        raise UsageError("name a new folder for the selected samples, or pass --dry-run")
    files = reader.pretrained_files()
    with closing(SampleTable(reader, shown)) as table:
        choice = Sieve(table, selection)
        if new is not None and not dry_run:
            if not len(choice.numbers):
                steps = ", ".join(f"{step} dropped {count:,}" for step, count in choice.dropped.items())
                raise PrepError(f"no sample of {reader.store.root} is left ({steps}), so nothing was written")
            _, tokenizer = load_pretrained(reader.recipe.replace(tokenizer=reader.store.root))
            record = choice.record | {"dropped": choice.dropped}
            copy = Copy("select", choice.numbers, record, reader.recipe, tokenizer, files, table.annotations)
            copy.pairs = choice.pairs if dedup or others else None
            info = write_copy(table, Store(new), copy)
    return SelectResult(info, len(choice.numbers), choice.dropped, choice.pairs, tuple(shown.notes))
