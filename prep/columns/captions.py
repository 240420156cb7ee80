"""The captions that columns of text hold."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from prep.columns.table import SampleTable, quoted
from prep.dataset.info import ShardInfo
from prep.dataset.reader import Selection
from prep.dataset.view import Caption
from prep.errors import UsageError

OWN = "caption"  # as the name of a column, it stands for all the captions that a sample has


class CaptionColumns:
    """A column of the manifest gives a text for each of a sample's rows, and any other its cell's texts."""

    def __init__(self, table: SampleTable, names: Sequence[str], flag: str = "--captions") -> None:
        self._table = table
        table.load(names)
        self.columns = list({one.name: one for one in map(table.column, names)}.values())
        for name in (column.name for column in self.columns):
            if (kind := table.type_of(flag, quoted(name))) not in ("VARCHAR", "VARCHAR[]"):
                raise UsageError(f"{flag} {name} holds {kind}, not text or lists of text")

    def of(self, shard: ShardInfo) -> list[list[Caption]]:
        """Each sample's captions, in the order of the columns. Only its own may repeat within a column."""
        reader, by_column = self._table.reader, []
        for name, source, field in self.columns:
            if name == OWN:
                by_column.append(own_captions(reader, shard))
                continue
            rows = [[cell] for cell in self._table.read(source, shard, [field])[0].to_pylist()]
            if source is self._table.manifest:  # The table has only the first row's cell, and a list as JSON.
                counts = reader.columns(shard, ["captions"])[0].to_pylist()
                places = [at for at, [cell] in enumerate(rows) if counts[at] != 1 or str(cell)[:1] == "["]
                for place, sample in zip(places, reader.samples(shard, places), strict=True):
                    rows[place] = [json.loads(extra).get(field) for extra in sample.description()["extra"]]
            by_column.append([list(_captions(name, cells)) for cells in rows])
        return [[one for some in sample for one in some] for sample in zip(*by_column, strict=True)]


def own_captions(reader: Selection, shard: ShardInfo) -> list[list[Caption]]:
    """The table has each first caption, so only the samples that have more are read."""
    firsts, counts = reader.columns(shard, ["caption", "captions"]).to_pydict().values()
    texts = [[first] * count for first, count in zip(firsts, counts, strict=True)]
    if several := [place for place, count in enumerate(counts) if count > 1]:
        for place, sample in zip(several, reader.samples(shard, several), strict=True):
            texts[place] = sample.description()["captions"]
    return [[Caption(OWN, text, place) for place, text in enumerate(own)] for own in texts]


def _captions(column: str, cells: list[Any]) -> Iterator[Caption]:
    seen = set()
    for place, cell in enumerate(cells):
        for text in cell if isinstance(cell, list) else [cell]:
            if text is not None and (text := str(text).strip()) and text not in seen:
                seen.add(text)
                yield Caption(column, text, place)
