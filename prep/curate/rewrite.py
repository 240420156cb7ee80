"""`rewrite_dataset`, which is `prep rewrite`: other captions or tokens beside the same frames."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from prep.curate.copying import Copied, Copy, write_copy
from prep.curate.select import Location
from prep.curate.table import SampleTable, quoted
from prep.dataset.info import DatasetInfo
from prep.dataset.lock import require_own_folder
from prep.dataset.reader import DatasetReader
from prep.dataset.sample import Sample, to_npy
from prep.dataset.table import SampleRow
from prep.dataset.tar import pack_sample
from prep.errors import UsageError
from prep.media.store import Store
from prep.progress import Progress
from prep.recipe import Recipe
from prep.text.pretrained import load_pretrained, pretrained_files
from prep.text.tokenizer import Tokenizer

_TEXT_KEYS = {"tokenizer", "context_length", "text_style"}
_PIXEL_KEYS = {"size", "mean", "std"}


@dataclass(frozen=True)
class RewriteResult:
    dataset: DatasetInfo  # what the new dataset.json holds
    notes: tuple[str, ...]  # what the command would print beside its summary


def rewrite_dataset(
    out: Location,
    new: Location,
    *,
    captions: str | Sequence[str] = (),
    tokenizer: Location | None = None,
    context_length: int | None = None,
    progress: bool = False,
) -> RewriteResult:
    """Copy the dataset `out` into `new` with other text. The keywords are the flags of `prep rewrite`."""
    columns = [captions] if isinstance(captions, str) else list(captions)
    given = {"tokenizer": tokenizer and os.fspath(tokenizer), "context_length": context_length}
    given = {key: value for key, value in given.items() if value is not None}
    if not columns and not given:
        raise UsageError("there is nothing to change: give --captions, --tokenizer or --context-length")
    reader, shown = DatasetReader(out), Progress(progress)
    require_own_folder(Store(new), "rewrite")
    recipe, encoder = _new_tokenizer(reader, given, shown)

    with closing(SampleTable(reader, shown)) as table:
        rewriter = _Rewriter(table, columns, encoder)
        stale = [one for one in table.annotations if columns and one.origin.get("kind") == "score"]
        copy = Copy(
            "rewrite",
            np.arange(len(reader)),
            ({"captions": columns} if columns else {}) | given,
            recipe,
            encoder,
            pretrained_files(recipe, encoder),
            [one for one in table.annotations if one not in stale],
            rewriter.change,
            {"recipe": recipe, "tokenizer": encoder.fingerprint},
        )
        info = write_copy(table, Store(new), copy)
    if kept := rewriter.without_text:
        shown.tell(f"Samples with no text in {', '.join(columns)} keep their captions: {kept:,}.")
    if stale:
        names = ", ".join(one.annotation.name for one in stale)
        shown.tell(f"{names} measured the old captions, and is left behind: run `prep score` again.")
    return RewriteResult(info, tuple(shown.notes))


def _new_tokenizer(
    reader: DatasetReader, given: dict[str, Any], progress: Progress
) -> tuple[Recipe, Tokenizer]:
    """A tokenizer's folder gives the settings for text, as in a build. Those of the frames cannot change."""
    if "tokenizer" not in given:
        recipe = reader.recipe.replace(**given)
        return recipe, load_pretrained(recipe.replace(tokenizer=reader.store.root))[1]
    theirs, tokenizer = load_pretrained(Recipe(**given))
    wanted = theirs.model_dump(include=_PIXEL_KEYS, exclude_unset=True)
    if others := sorted(key for key, value in wanted.items() if value != getattr(reader.recipe, key)):
        progress.tell(
            f"The model of {theirs.tokenizer} expects another {', '.join(others)} than the frames have."
            " Only a build changes those."
        )
    return reader.recipe.replace(**theirs.model_dump(include=_TEXT_KEYS)), tokenizer


class _Rewriter:
    """Takes every sample, in order."""

    def __init__(self, table: SampleTable, names: list[str], tokenizer: Tokenizer) -> None:
        self._table, self._tokenizer, self.without_text = table, tokenizer, 0
        table.load(names)
        self._columns = [table.column(name) for name in names]
        for name in (column.name for column in self._columns):
            if (kind := table.type_of("--captions", quoted(name))) not in ("VARCHAR", "VARCHAR[]"):
                raise UsageError(f"--captions {name} holds {kind}, not text or lists of text")
        self._cells = self._read_cells()

    def change(self, sample: Sample, row: SampleRow) -> Copied:
        about = sample.description()
        if self._columns:
            if found := list(self._captions(about, next(self._cells))):
                places, about["captions"] = [place for place, _ in found], [text for _, text in found]
                about |= {key: [about[key][place] for place in places] for key in ("rows", "extra")}
            self.without_text += not found
        encoded = self._tokenizer.encode(about["captions"])
        members: dict[str, Any] = sample.members | {
            "tokens.npy": to_npy(encoded.ids),
            "txt": about["captions"][0].encode(),
            "json": json.dumps(about, ensure_ascii=False).encode(),
        }
        row = row._replace(
            caption=about["captions"][0], captions=len(encoded.ids), tokens=int(encoded.lengths[0])
        )
        return Copied(pack_sample(sample.key, members), row, about)

    def _captions(self, about: dict[str, Any], cells: Sequence[Any]) -> Iterator[tuple[int, str]]:
        """Each new caption, after the place of the row that it belongs to."""
        seen = set()
        for column, cell in zip(self._columns, cells, strict=True):
            if column.name == "caption":
                seen.update(about["captions"])
                yield from enumerate(about["captions"])
                continue
            by_row = [cell]
            if column.source is self._table.manifest:  # The table has only the first row's cell.
                by_row = [json.loads(extra).get(column.field) for extra in about["extra"]]
            for place, value in enumerate(by_row):
                for text in value if isinstance(value, list) else [value]:
                    if text is not None and (text := str(text).strip()) and text not in seen:
                        seen.add(text)
                        yield place, text

    def _read_cells(self) -> Iterator[tuple[Any, ...]]:
        for batch in self._table.batches(", ".join(quoted(column.name) for column in self._columns)):
            yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)
