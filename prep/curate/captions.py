"""Changing single captions: keeping the good ones, and saving those of copies that are dropped."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prep.columns.captions import OWN, own_captions
from prep.columns.sources import AnnotatedColumns
from prep.columns.table import SampleTable, quoted
from prep.curate.options import SelectOptions
from prep.dataset.annotations import SCORE, Annotation
from prep.dataset.caption_lists import CAPTIONS, add_captions
from prep.dataset.info import ShardInfo
from prep.dataset.origin import Origin
from prep.dataset.reader import Selection, ahead
from prep.dataset.view import Caption, CaptionFiles, ChangedCaptions
from prep.errors import UsageError
from prep.media.store import Store

_CANDIDATE = pa.schema(
    {"owner": pa.int64(), "caption_column": pa.string(), OWN: pa.string(), "place": pa.int64()}
)


def store_captions(
    reader: Selection, files: CaptionFiles, shard: ShardInfo, captions: Mapping[str, Sequence[Caption]]
) -> None:
    """`captions` has the new ones of some of the shard's samples, by key."""
    if captions:
        tokens = reader.tokenizer.encode([found[0].text for found in captions.values()]).lengths
        files.write(shard, ChangedCaptions.of(captions, tokens.tolist()))


class CaptionChoice:
    """What --captions-where and --best-captions ask of a dataset. Making it checks them."""

    def __init__(self, table: SampleTable, options: SelectOptions) -> None:
        self._table, self._where, self._most = table, options.captions_where, options.best_captions
        scores = {one.prefix.lower(): one for one in table.annotations if one.origin.get("kind") == "score"}
        self._rank = None
        if self._most:
            by = {name.lower() for name in table.named_in(options.by)} if options.by else set()
            if options.by and (by & {OWN, *scores} or not options.ranks_samples):
                self._rank = options.by
            elif SCORE in scores or len(scores) == 1:
                self._rank = quoted(SCORE if SCORE in scores else next(iter(scores)))
            else:
                remedy = f"choose {' or '.join(scores)} with --by" if scores else "run `prep score` first"
                raise UsageError(f"--best-captions ranks by each caption's score: {remedy}")
        named = {name.lower() for text in (self._where, self._rank) if text for name in table.named_in(text)}
        self._scores = [source for name, source in scores.items() if name in named]
        # A score that also rated other columns must become the mean of a sample's captions in every sample.
        self._changes_all = any({*one.origin.get("captions", ())} - {OWN} for one in scores.values())
        self.dropped = 0  # captions

    def apply(self, numbers: np.ndarray, files: CaptionFiles) -> np.ndarray:
        """Store the changed captions of these samples, and give the samples that still have any."""
        if not len(numbers):
            return numbers
        reader, progress = self._table.reader.only(numbers), self._table.progress
        with progress.stage("Reading captions", "shards", len(reader.shards)) as stage:
            candidates = _Candidates(reader, self._scores, files.store)
            for _ in stage.counting(ahead(reader, candidates.gather, reader.shards)):
                pass
        if not len(candidates):
            return numbers[:0]
        with closing(SampleTable(reader, progress, keep=self._table.keep, rows=candidates)) as table:
            kept = np.zeros(len(candidates), bool)
            kept[table.numbers_where(self._where, "--captions-where")] = True
            ranks = None if self._rank is None else table.ranks_that_differ("--by", self._rank)
        left, first = np.zeros(len(reader), bool), 0
        for shard, start in zip(reader.shards, reader.starts, strict=False):
            found = candidates.read(shard, _CANDIDATE.names)
            part, first = slice(first, first + len(found)), first + len(found)
            owners = found["owner"].to_numpy()
            if ranks is not None and self._most:
                best = np.flatnonzero(kept[part])
                best = best[np.argsort(-ranks[part][best], kind="stable")]
                kept[part][best] = within_cap(owners[best], self._most)
            left[start + owners[kept[part]]] = True
            is_own = np.array(found["caption_column"].to_pylist(), object) == OWN
            is_changed = np.isin(owners, owners[~(kept[part] & is_own)]) | self._changes_all
            keys, changed = reader.index(shard)["key"], defaultdict(list)
            for owner, *caption in zip(
                *found.filter(kept[part] & is_changed).to_pydict().values(), strict=True
            ):
                changed[keys[owner].decode()].append(Caption(*caption))
            store_captions(reader, files, shard, changed)
        self.dropped = int((~kept).sum())
        return numbers[left]


class _Candidates:
    """A row for each caption: a sample's own, and then those of other columns that these scores rated."""

    prefix = ""

    def __init__(self, reader: Selection, scores: list[AnnotatedColumns], folder: Store) -> None:
        self._reader, self._folder, self._counts = reader, folder.url("candidates"), dict[str, int]()
        self._scores = [
            AnnotatedColumns(Annotation(reader, one.prefix), one.origin, one.schema) for one in scores
        ]
        self.fields = [OWN, "caption_column", "tokens", *(one.prefix for one in scores)]
        os.makedirs(self._folder)

    def __len__(self) -> int:
        return sum(self._counts.values())

    def owners(self, shard: ShardInfo) -> pa.ChunkedArray:
        return self.read(shard, ["owner"])[0]

    def places(self, shard: ShardInfo) -> Iterator[tuple[int, int]]:
        return zip(*self.read(shard, ["owner", "place"]).to_pydict().values(), strict=True)

    def converted(self, field: str, cell: str) -> str:
        return cell

    def read(self, shard: ShardInfo, fields: list[str]) -> pa.Table:
        table = pq.ParquetFile(f"{self._folder}/{shard.stem}").read([*{*fields, OWN}], use_threads=False)
        if "tokens" in fields:
            texts = table[OWN].to_pylist()
            lengths = self._reader.tokenizer.encode(texts).lengths if texts else np.arange(0)
            table = table.append_column("tokens", pa.array(lengths, pa.int64()))
        return table.select(fields)

    def gather(self, shard: ShardInfo) -> None:
        counts = self._reader.columns(shard, ["captions"])[0].to_pylist()
        rated = [self._rated(source, shard, counts) for source in self._scores]
        # Where a score lists all of a sample's own captions, the shard need not be read for them.
        own = [[text for column, text, _ in some if column == OWN] for some in (rated or [[]])[0]]
        if list(map(len, own)) != counts:
            own = [[one.text for one in some] for some in own_captions(self._reader, shard)]
        rows = []
        for owner, (texts, *entries) in enumerate(zip(own, *rated, strict=True)):
            others = {text: column for some in entries for column, text, _ in some[::-1] if column != OWN}
            scores = [{text: score for _, text, score in some} for some in entries]
            found = [(OWN, text, place) for place, text in enumerate(texts)]
            found += [(column, text, 0) for text, column in reversed(others.items()) if text not in texts]
            rows += [(owner, *one, *(some.get(one[1]) for some in scores)) for one in found]
        schema = pa.schema([*_CANDIDATE, *((one.prefix, pa.float64()) for one in self._scores)])
        table = pa.table(list(zip(*rows, strict=True)), schema) if rows else schema.empty_table()
        pq.write_table(table, f"{self._folder}/{shard.stem}")
        self._counts[shard.name] = len(table)

    def _rated(self, source: AnnotatedColumns, shard: ShardInfo, counts: list[int]) -> list[list[Any]]:
        """Each sample's captions as column, text and score."""
        if CAPTIONS in source.schema.names:
            lists = source.read(shard, [CAPTIONS])[0].to_pylist()
            return [[(one["column"], one["text"], one["score"]) for one in some or ()] for some in lists]
        if max(counts) > 1:
            raise UsageError(
                f"{source.prefix} has only the mean over each sample's captions, as an earlier release stored"
                " it: run `prep score --replace`"
            )
        columns = self._reader.columns(shard, [OWN])[0], source.read(shard, source.fields)[0]
        return [[(OWN, *one)] for one in zip(*(column.to_pylist() for column in columns), strict=True)]


def within_cap(groups: np.ndarray, cap: int) -> np.ndarray:
    """Whether each is among the first `cap` of its group."""
    order = np.argsort(groups, kind="stable")
    groups, within = groups[order], np.ones(len(order), bool)
    within[order[cap:]] = groups[cap:] != groups[:-cap]
    return within


class Bequest:
    """The captions of dropped samples, which go to the kept sample of the same media and span."""

    def __init__(self, reader: Selection, donors: np.ndarray, heirs: np.ndarray, files: CaptionFiles) -> None:
        """`reader` has all the samples, with the captions in `files`. `donors` are rising."""
        self._reader, self._donors, self._heirs = reader, donors, heirs
        self._folder = files.store.url("bequest")
        self._lent: dict[str, pa.Table | None] = {}
        self.count = 0  # captions that were new to their heir

    def captions(self) -> CaptionFiles:
        """All the changed captions, with those that are taken over."""
        reader, files = self._reader, CaptionFiles(Store(self._folder), {})
        taken: dict[int, list[Caption]] = defaultdict(list)
        for heir, about in zip(self._heirs.tolist(), _descriptions(reader, self._donors), strict=True):
            rows = zip(about["captions"], about["rows"], about["extra"], strict=False)
            taken[heir] += [Caption(OWN, text, 0, row, extra) for text, row, extra in rows]
        heirs = reader.only(numbers := np.unique(self._heirs))
        starts = dict(zip((shard.name for shard in heirs.shards), enumerate(heirs.starts), strict=False))
        for shard in reader.shards:
            changed = found.by_key() if (found := reader.changed_captions(shard)) else {}
            if shard.name in starts:
                which, start = starts[shard.name]
                keys, own = heirs.index(heirs.shards[which])["key"], own_captions(heirs, heirs.shards[which])
                for heir, key, captions in zip(numbers[start:], map(bytes.decode, keys), own, strict=False):
                    by_text = {one.text: one for one in captions}
                    if new := [one for one in taken[heir] if by_text.setdefault(one.text, one) is one]:
                        changed[key] = changed.get(key, captions) + new
                    self.count += len(new)
            store_captions(reader, files, shard, changed)
        return files

    def scored(self, name: str, numbers: np.ndarray) -> tuple[Origin, pa.Table] | None:
        """An annotation of captions for these rising samples of one shard, when any of them is an heir."""
        if not (given := np.isin(self._heirs, numbers)).any():
            return None
        some = self._reader.only(numbers)
        found = Annotation(some, name).read(some.shards[0])
        if not found or CAPTIONS not in found[1].column_names:
            return None
        if name not in self._lent:
            self._lent[name] = self._spooled(name, *found)
        if (lent := self._lent[name]) is None:
            return None
        rows = pa.concat_tables(lent.slice(at, 1) for at in np.flatnonzero(given))
        return found[0], add_captions(found[0], found[1], rows, numbers.searchsorted(self._heirs[given]))

    def _spooled(self, name: str, origin: Origin, like: pa.Table) -> pa.Table | None:
        """The donors' rows, on disk, as their vectors are large. None unless they all have one."""
        donors, path = self._reader.only(self._donors), f"{self._folder}-{name}"
        annotation = Annotation(donors, name)
        with pa.ipc.new_file(path, like.schema) as file:
            for shard in donors.shards:
                if not (found := annotation.read(shard)) or found[0] != origin:
                    return None
                file.write_table(found[1].cast(like.schema))
        return pa.ipc.open_file(pa.memory_map(path)).read_all()


def _descriptions(reader: Selection, numbers: np.ndarray) -> Iterator[dict[str, Any]]:
    some = reader.only(numbers)
    for shard in some.shards:
        yield from (sample.description() for sample in some.samples(shard, range(shard.samples)))
