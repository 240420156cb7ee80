"""Which samples and captions `prep select` keeps."""

from contextlib import ExitStack, closing

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.builder.fence import Fence, Split
from prep.builder.videos import STEM, Videos, in_val, places_in, texts
from prep.columns.table import SampleTable
from prep.curate.captions import Bequest, CaptionChoice, within_cap
from prep.curate.copies import Matches, copies_in, copies_within, no_pairs, pairs, similarity
from prep.curate.keys import listed
from prep.curate.options import SelectOptions
from prep.dataset.embeddings import find_embeddings
from prep.dataset.reader import Selection
from prep.dataset.view import CaptionFiles
from prep.errors import UsageError
from prep.media.store import Store

_PIXELS = {"frames", "sampling", "fps", "resize", "size", "crop", "interpolation", "tonemap"}
_SPLIT_BY = "a build cannot tell which samples --split-by would join. Instead,"


class Sieve:
    """Making one runs the steps.

    `stack` closes what it opens, and `scratch` takes the captions that it changes.
    """

    def __init__(self, table: SampleTable, options: SelectOptions, scratch: Store, stack: ExitStack) -> None:
        self.reader, self._table, self._options = table.reader, table, options
        self.numbers = np.arange(len(self.reader))  # rising
        self.dropped: dict[str, int] = {}  # samples, by each step
        self.dropped_captions = 0  # by --captions-where and --best-captions
        self.pairs = no_pairs()
        self.captions = CaptionFiles(scratch, {})
        self.bequest: Bequest | None = None
        self.fence = Fence() if options.dry_run else Fence.of(self.reader)
        self._videos: Videos | None = None

        # All that can be wrong with the options is found before the steps that take long.
        self.similar = similar = similarity(self.reader, options.similar, options.model)
        others = [Selection(location) for location in options.others]
        for other in others if similar else ():
            find_embeddings(other, similar and similar.model)
        by = options.by if options.ranks_samples else None
        asked = {"--where": options.where, "--per": options.per, "--by": by, "--split-by": options.split_by}
        table.prepare({flag: text for flag, text in asked.items() if text is not None})
        ranks = self._ranks(by)
        of_captions = options.captions_where is not None or options.best_captions
        choice = CaptionChoice(table, options) if of_captions else None
        if options.split_by is not None:
            self.fence = self.fence.blocked(_SPLIT_BY, "the same flags")
        groups = None if options.split_by is None else _groups(table, options.split_by)

        if options.keys is not None:
            self._keep("--keys", listed(table, options.keys))
        if options.where is not None:
            holds = np.isin(self.numbers, table.numbers_where(options.where), kind="table")
            self._keep("--where", self.numbers[holds])
        if choice:
            step = "--captions-where" if options.captions_where else "--best-captions"
            self._keep(step, choice.apply(self.numbers, self.captions))
            self.dropped_captions = choice.dropped
            changed = self.reader.only(np.arange(len(self.reader)), self.captions)
            self._table = table = stack.enter_context(closing(self._table_of(changed)))
            ranks = self._ranks(by)
        for other in others:
            with closing(self._table_of(other)) as theirs:
                self._keep_out(theirs, groups)
        copies = kept = np.arange(0)
        if options.dedup:
            found = copies_within(table, self.numbers, similar, ranks)
            self._drop("--dedup", table, found)
            copies = np.concatenate([one.numbers for one in found])
            kept = np.concatenate([one.matches for one in found])
        if options.cap is not None and options.per is not None:
            ranked = self._best_first(ranks)
            self._keep("--cap", ranked[within_cap(table.groups("--per", options.per)[ranked], options.cap)])
        if options.top is not None:
            self._keep("--top", self._best_first(ranks)[: max(round(options.top * len(self.numbers)), 1)])
        if options.split:
            self._split(Split(options.split, options.val_share or 0.1, options.seed or 0), groups, copies)
        if len(copies) and not options.dry_run:
            self._name_after(copies, kept)
            if not options.best_captions:
                self._take_over_captions(copies, kept)

    @property
    def videos(self) -> Videos:
        """Those of the whole dataset, so that a video is on the same side in every view of it."""
        self._videos = self._videos or Videos(self.reader.whole)
        return self._videos

    def _table_of(self, reader: Selection) -> SampleTable:
        return SampleTable(reader, self._table.progress, keep=self._table.keep)

    def _ranks(self, by: str | None) -> np.ndarray | None:
        if by is None:
            return None
        return self._table.ranks_that_differ("--by", by, strictly=self._options.top is not None)

    def _best_first(self, ranks: np.ndarray | None) -> np.ndarray:
        """Of equals the earlier sample comes first, and those without a value come last."""
        if ranks is None or not len(self.numbers):
            return self.numbers
        if np.isnan(ranks[self.numbers]).all():
            raise UsageError("--by cannot rank: it has no value for any of the samples that are left")
        return self.numbers[np.argsort(-ranks[self.numbers], kind="stable")]

    def _keep_out(self, other: SampleTable, groups: pa.ChunkedArray | None) -> None:
        theirs, in_whole = Videos(other.reader), self.reader.numbers_in_whole()
        matches = _same_video(self.videos, self.reader.whole, theirs, other.reader)[in_whole]
        if groups is not None and self._options.split_by:
            values = other.texts(f"in {other.reader.store.root}, --split-by", self._options.split_by)
            same = pc.index_in(groups, values.combine_chunks(), skip_nulls=True).fill_null(-1)
            matches = np.where(matches < 0, same.to_numpy(), matches)
        before = self.numbers
        found = [Matches("source", before, matches[before], np.zeros(len(before))).only(matches[before] >= 0)]
        found += copies_in(other, self._table, before[matches[before] < 0], self.similar)
        self._drop("--not-in", other, found)
        media, _, stems = self.videos.links(in_whole[np.setdiff1d(before, self.numbers, True)])
        cut = self.videos.cut[in_whole[matches >= 0]]  # A clip that only looks like theirs bars no other.
        self.fence = self.fence.barring(*theirs.links(), media, cut, stems).apart_from(
            other.reader.store.root
        )

    def _split(self, split: Split, groups: pa.ChunkedArray | None, dropped_copies: np.ndarray) -> None:
        """No sample changes sides. Train leaves out its copies of whatever a selection of val may hold."""
        in_whole, table = self.reader.numbers_in_whole(), self._table
        held_out = self.videos.held_out(in_whole, split.share, split.seed)
        if groups is not None:
            held_out[groups.is_valid().to_numpy()] = in_val(
                texts(groups.drop_null()), split.share, split.seed
            )
            videos = self.videos.firsts[in_whole]
            if torn := len(np.intersect1d(videos[held_out], videos[~held_out])):
                table.progress.tell(f"--split-by has put parts of {torn:,} pictures or videos on both sides.")
        else:
            self.fence = self.fence.within(split).apart_from(self.reader.whole.store.root)
        self._keep("--split", self.numbers[held_out[self.numbers] == (split.side == "val")])
        held_out[dropped_copies] = False
        if split.side == "train" and held_out.any():
            (found,) = copies_in(table, table, self.numbers, None, np.flatnonzero(held_out))
            if len(found.numbers):
                self._drop("the check for copies of val", table, [found])
                self._name_after(found.numbers, found.matches)

    def _name_after(self, copies: np.ndarray, kept: np.ndarray) -> None:
        """An append must bring a copy to its keeper's side."""
        in_whole = self.reader.numbers_in_whole()
        self.fence = self.fence.naming(self.videos.named_after(in_whole[copies], in_whole[kept]))

    def _take_over_captions(self, donors: np.ndarray, heirs: np.ndarray) -> None:
        involved, places = np.unique(np.append(donors, heirs), return_inverse=True)
        cells = self._table.arrow(["media_id", "start", "end"], involved).take(places).columns
        same = np.isin(heirs, self.numbers)
        for column in cells:
            same &= pc.equal(column[: len(donors)], column[len(donors) :]).fill_null(False).to_numpy()
        if same.any():
            order = np.flatnonzero(same)[np.argsort(donors[same])]
            reader = self.reader.only(np.arange(len(self.reader)), self.captions)
            self.bequest = Bequest(reader, donors[order], heirs[order], self.captions)
            self.captions = self.bequest.captions()

    def _keep(self, step: str, numbers: np.ndarray) -> None:
        self.dropped[step] = self.dropped.get(step, 0) + len(self.numbers) - len(numbers)
        self.numbers = np.sort(numbers)

    def _drop(self, step: str, other: SampleTable, found: list[Matches]) -> None:
        self.pairs = pa.concat_tables([self.pairs, pairs(step, self._table, other, found)])
        gone = np.concatenate([one.numbers for one in found])
        self._keep(step, np.delete(self.numbers, self.numbers.searchsorted(gone)))


def _groups(table: SampleTable, expression: str) -> pa.ChunkedArray:
    values = table.texts("--split-by", expression)
    if values.null_count == len(values) or not table.named_in(expression):
        cause = (
            "has no value for any sample"
            if values.null_count
            else 'is a constant: a "name" takes double quotes'
        )
        raise UsageError(f"--split-by {expression[:200]!r} {cause}")
    return values


def _same_video(ours: Videos, our_reader: Selection, theirs: Videos, their_reader: Selection) -> np.ndarray:
    """For each of our samples, one of theirs that is of the same video, or -1."""
    links = [(ours.media, theirs.media), (ours.cut, theirs.cut)]
    if ours.released.any() or theirs.released.any():
        alike = our_reader.recipe.model_dump(include=_PIXELS) == their_reader.recipe.model_dump(
            include=_PIXELS
        )
        own, other = _telling_names(ours, our_reader, alike), _telling_names(theirs, their_reader, alike)
        links += [(own * ours.released, other), (own, other * theirs.released)]
    matches = np.full(len(ours.media), -1)
    for own, other in links:
        distinct, firsts = np.unique(other, return_index=True)
        places = places_in(distinct, own)
        matches = np.where((matches < 0) & (places >= 0), firsts[places], matches)
    by_video = np.full(len(matches), -1)
    by_video[ours.firsts[matches >= 0]] = matches[matches >= 0]
    return np.where(matches < 0, by_video[ours.firsts], matches)


def _telling_names(videos: Videos, reader: Selection, built_alike: bool) -> np.ndarray:
    """Two tables may each hold a 0.png. So pictures are left to their pixels, or must also agree in size."""
    table = pa.concat_tables(
        reader.columns(shard, ["duration", "width", "height"]) for shard in reader.shards
    )
    duration, width, height = (column.to_numpy() for column in table.columns)
    names = videos.named[STEM]
    return np.where(
        duration > 0, names, (names ^ (width << 32 | height << 1).view(np.uint64)) * (not built_alike)
    )
