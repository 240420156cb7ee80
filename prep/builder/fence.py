"""What an append must keep out of one side of a split, or out of a selection that `--not-in` has cleaned."""

import io
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prep.builder.videos import CUT, MEDIA, Names, Videos, in_val, link, name_links, places_in, texts
from prep.copies.confirm import BlindLookout, Lookout
from prep.copies.duplicates import Looks
from prep.dataset.history import without_secrets
from prep.dataset.info import PAIRS_FILE
from prep.dataset.reader import Selection
from prep.dataset.sample import Sample
from prep.dataset.table import SampleRow
from prep.dataset.tar import split_sample
from prep.errors import PrepError
from prep.media.store import Store

FENCE = "fence"  # its key in a dataset's `selection`
BARRED_FILE, LOOKS_FILE = "plan/barred.npy", "plan/looks.npy"
_LOOK = np.dtype([("hash", "<u8", 4), ("duration", "<f8")])
_WAY_THROUGH = (
    "build the new rows into a new folder, `prep select` from that with {}, and `prep merge` the two"
)


class Split(NamedTuple):
    side: str
    share: float
    seed: int

    def holds(self, names: Iterable[str]) -> np.ndarray:
        return in_val(names, self.share, self.seed) == (self.side == "val")


@dataclass(frozen=True)
class Fence:
    """A selection of a selection has both their fences. A new video goes to the side that it draws."""

    splits: tuple[Split, ...] = ()
    barred: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))  # rising links
    obstacle: str | None = None  # why no append can be made safe, and what to do instead
    names: Names = field(default_factory=Names.joined)  # the videos that were there when it was split
    apart: tuple[str, ...] = ()  # the datasets that hold what is kept out, with its pixels
    looks: Looks | None = None  # the hashes of all that, once one of those datasets is gone

    @classmethod
    def of(cls, reader: Selection) -> Self:
        """`names` has only those that the whole dataset does not store."""
        if FENCE not in (record := reader.info.selection):
            return cls._of_released(reader) if record else cls()
        fence = cls(tuple(Split(*one) for one in record[FENCE].get("splits", ())))
        fence = replace(fence, obstacle=record[FENCE].get("obstacle"))
        fence = fence.apart_from(*(_moved_to(reader, one) or one for one in record[FENCE].get("apart", ())))
        if (checksum := record[FENCE].get("looks")) and not all(_moved_to(reader, x) for x in fence.apart):
            stored = np.load(io.BytesIO(reader.read_checked(LOOKS_FILE, checksum)))
            fence = replace(fence, looks=Looks(stored["hash"].copy(), stored["duration"]))
        if reader.info.view:
            fence = fence.naming(Names.stored(reader.store))
        if checksum := record[FENCE].get("barred"):
            try:
                fence = fence.barring(np.load(io.BytesIO(reader.read_checked(BARRED_FILE, checksum))))
            except PrepError as error:
                fence = fence.blocked(
                    f"what --not-in kept out is not known ({error}). Restore that file, or", "--not-in"
                )
        return fence

    def admits(self, media_id: str | None, cut_from: str | None, source: str, media_root: str) -> bool:
        _, stem, spelling = name_links(source, media_root)
        links = np.array([link(MEDIA, media_id), link(CUT, cut_from), stem, spelling], np.uint64)
        if (places_in(self.barred, links) >= 0).any():
            return False
        *sure, spelled = places_in(self.names.links, links).tolist()
        known = [at for at in sure if at >= 0] or [spelled] * (spelled >= 0)
        names = [self.names.videos[at].as_py() for at in known] or [cut_from or media_id or source]
        return all(split.holds(names).all() for split in self.splits)

    def keeps_out(self, links: np.ndarray) -> np.ndarray:
        """For each link, whether it is of a video that is known to belong outside."""
        outside, places = places_in(self.barred, links) >= 0, places_in(self.names.links, links)
        known = self.names.videos.take(places[places >= 0])
        for split in self.splits:
            outside[places >= 0] |= ~split.holds(texts(known))
        return outside

    def outside(self, reader: Selection) -> np.ndarray:
        """The numbers of its samples that `keeps_out`."""
        return np.flatnonzero(np.any([self.keeps_out(links) for links in Videos(reader).links()], axis=0))

    def names_for(self, videos: Videos, chosen: Selection) -> Names:
        """What a copy must store of its whole dataset's videos. An append to a side must know both sides."""
        return Names.joined(
            [self.names, videos.names_for(None if self.splits else chosen.numbers_in_whole())]
        )

    def naming(self, names: Names) -> Self:
        return replace(self, names=Names.joined([names, self.names]))

    def barring(self, *links: np.ndarray) -> Self:
        barred = np.unique(np.concatenate([self.barred, *links]))
        return replace(self, barred=barred[barred != 0])

    def within(self, *splits: Split) -> Self:
        return replace(self, splits=tuple(dict.fromkeys([*self.splits, *splits])))

    def apart_from(self, *locations: str) -> Self:
        return replace(self, apart=tuple(dict.fromkeys([*self.apart, *locations])))

    def blocked(self, cause: str, flags: str) -> Self:
        return replace(self, obstacle=self.obstacle or f"{cause} {_WAY_THROUGH.format(flags)}")

    def lacking(self, location: str) -> Self:
        cause = f"only {location}, which is gone, can show what must stay out of it. Put that back, or"
        return self.blocked(cause, "--not-in for each dataset that it must not share samples with")

    def lookouts(self, ours: Selection, itself: bool = False) -> list[Lookout]:
        """For those of the datasets `apart` that are still there. With `itself`, `ours` may be one."""
        found = (Selection(place) for one in self.apart if (place := _moved_to(ours, one, itself)))
        return [Lookout(one.only(self.outside(one)), ours) for one in found]

    def write(self, store: Store, ours: Selection, is_view: bool = False) -> dict[str, Any]:
        """Gives its entry for `selection`. A copy may outlive those `apart`, so it gets their hashes."""
        record: dict[str, Any] = {"splits": list(map(list, self.splits)), "obstacle": self.obstacle}
        record["apart"] = list(map(without_secrets, self.apart))
        if len(self.barred):
            record["barred"] = _save(store, BARRED_FILE, self.barred)
        if self.looks or (self.apart and not is_view):
            found = [one.looks for one in self.lookouts(ours, itself=True)]
            if self.looks or len(found) == len(self.apart):
                columns = map(np.concatenate, zip(*found, *filter(None, [self.looks]), strict=True))
                record["looks"] = _save(store, LOOKS_FILE, np.rec.fromarrays(list(columns), _LOOK))
        return {FENCE: {key: value for key, value in record.items() if value}}

    @classmethod
    def _of_released(cls, reader: Selection, below: tuple[str, ...] = ()) -> Self:
        """Releases recorded only their flags, so the datasets that those name are asked."""
        record, fence = reader.info.selection, cls()
        parent = _released_parent(reader, below)
        if parent is not None and parent.info.selection:
            fence = cls._of_released(parent, (*below, reader.store.root))
        if side := record.get("split"):
            fence = fence.within(Split(side, record.get("val_share", 0.1), record.get("seed", 0)))
            if parent is None:
                fence = fence.lacking(record["from"])
            else:
                fence = fence.naming(Videos(parent).names_for(None)).apart_from(parent.store.root)
        for location in record.get("not_in", ()):
            if found := _moved_to(reader, location):
                fence = fence.barring(*Videos(Selection(found)).links()).apart_from(found)
            else:
                fence = fence.lacking(location)
        if record.get("not_in") and parent is not None:
            fence = fence.barring(*Videos(parent).links(_dropped_by_not_in(reader, parent)))
        return fence


class Gate:
    """A fence as an append meets it. Ids tell a known video, and pixels a new file that copies one."""

    def __init__(self, reader: Selection) -> None:
        self._reader, fence = reader, Fence.of(reader)
        self._fence = fence.naming(Names.stored(reader.store)) if fence.splits else fence
        if not (fence.splits or len(fence.barred)):
            self._fence = fence = replace(fence, apart=(), looks=None)
        for location in () if fence.looks else fence.apart:
            fence = fence if _moved_to(reader, location) else fence.lacking(location)
        self.refusal = fence.obstacle and f"nothing can be added to {reader.store.root}, as {fence.obstacle}"

    def admits(self, packed: bytes, row: SampleRow, media_root: str) -> bool:
        fence = self._fence
        if not fence.admits(row.media_id, row.cut_from, row.source, media_root):
            return False
        is_known = places_in(fence.names.links, np.array([link(MEDIA, row.media_id)], np.uint64))[0] >= 0
        if is_known and any(split.side == "val" for split in fence.splits):
            return True  # Of two copies that were there at the split, it was train that left its own out.
        sample = Sample("", row.key, packed, split_sample(packed))
        return not any(lookout.sees(sample, row) for lookout in self._lookouts)

    @cached_property
    def _lookouts(self) -> list[Lookout | BlindLookout]:
        looks = self._fence.looks
        return [*self._fence.lookouts(self._reader), *([BlindLookout(looks)] if looks else [])]


def _save(store: Store, name: str, values: np.ndarray) -> str:
    np.save(file := io.BytesIO(), values)
    store.write(name, file.getvalue())
    return sha256(file.getvalue()).hexdigest()


def _moved_to(reader: Selection, location: str, itself: bool = False) -> str | None:
    found = (one.store.root for one in _moved(reader, location))
    return next((root for root in found if itself or root != reader.store.root), None)


def _moved(reader: Selection, location: str) -> Any:
    """The dataset at a recorded place, and then the one of that name beside `reader`."""
    for place in (location, f"{os.path.dirname(reader.store.root)}/{os.path.basename(location)}"):
        with suppress(PrepError):
            yield Selection(place)


def _released_parent(reader: Selection, below: tuple[str, ...]) -> Selection | None:
    first = reader.columns(reader.shards[0], ["key", "source"]).to_pylist()[0]
    for parent in _moved(reader, reader.info.selection["from"]):
        if parent.store.root not in (*below, reader.store.root):
            with suppress(PrepError):
                if any(first in parent.columns(one, list(first)).to_pylist() for one in parent.shards):
                    return parent
    return None


def _dropped_by_not_in(reader: Selection, parent: Selection) -> np.ndarray:
    keys = set()
    with suppress(OSError, pa.ArrowException):
        pairs = pq.ParquetFile(pa.BufferReader(reader.store.read(PAIRS_FILE))).read(["key", "step"])
        keys = {one["key"].encode() for one in pairs.to_pylist() if one["step"] == "--not-in"}
    return np.flatnonzero([key in keys for one in parent.shards for key in parent.index(one)["key"].tolist()])
