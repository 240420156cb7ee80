"""Which samples are of one video, and the name that draws each video's side of a split.

A *link* is a hash of something that ties a sample to others. Two samples are of one video when their media id
or their `cut_from` agrees, and the earliest of them names it. Samples of released datasets have no ids, so
their files' names are their links, to each other and to newer samples.

A copy may lack the sample that named a video, or that joined two of its files. So it stores the name that
each link had in its parent, and no side moves.
"""

import posixpath
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from hashlib import blake2b
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_64_intdigest

from prep.builder.plan.inherited import lineage
from prep.dataset.reader import Selection, ahead, arrow_numbers
from prep.errors import DatasetError
from prep.media.ref import resolve
from prep.media.store import Store
from prep.values import VIDEO_SUFFIXES

NAMES_FILE = "plan/videos.parquet"
# The kinds of link. A file is known by its whole path, by that without a video's extension, and as spelled.
MEDIA, CUT, PATH, STEM, SPELLING = range(5)
_SPAN = re.compile(r"_(\d{6})_(\d{6})(\.\w+)?$")  # VATEX and Kinetics name a clip after its video
_DAY, _MONTH = r"(0[1-9]|[12]\d|3[01])", r"(0[1-9]|1[0-2])"
_MOMENT = re.compile(rf"_(\d\d{_MONTH}{_DAY}|{_DAY}{_MONTH}\d\d)_([01]\d|2[0-3])([0-5]\d){{2}}")


def link(kind: int, text: str | None) -> int:
    """0 stands for none. Only the links of names are odd."""
    return 0 if not text else xxh3_64_intdigest(text.encode(errors="replace"), kind) & ~1 | (kind >= PATH)


def name_links(source: str, media_root: str) -> tuple[int, int, int]:
    path = _without_span(resolve(source, media_root))
    stem, suffix = posixpath.splitext(path)
    stem = stem if suffix.lower() in VIDEO_SUFFIXES else path
    return link(PATH, path), link(STEM, stem), link(SPELLING, _spelling(source))


def in_val(names: Iterable[str], share: float, seed: int) -> np.ndarray:
    draws = bytearray()
    for name in names:
        draws += blake2b(f"{seed} {name}".encode(), digest_size=4).digest()
    return np.frombuffer(draws, "<u4") < share * 2**32


def texts(column: pa.ChunkedArray) -> Iterator[str]:
    for first in range(0, len(column), 1 << 16):
        yield from column[first : first + (1 << 16)].to_pylist()


def places_in(rising: np.ndarray, links: np.ndarray) -> np.ndarray:
    """Where each link is, or -1."""
    if not len(rising):
        return np.full(len(links), -1)
    places = rising.searchsorted(links).clip(max=len(rising) - 1)
    return np.where((rising[places] == links) & (links != 0), places, -1)


class Names(NamedTuple):
    """The video that each link belongs to."""

    links: np.ndarray  # rising
    videos: pa.ChunkedArray

    @classmethod
    def joined(cls, parts: Sequence["Names"] = ()) -> Self:
        """The parts' links may come in any order. Where one repeats, the first counts."""
        links = np.concatenate([np.zeros(1, np.uint64), *(part.links for part in parts)])
        chunks = [chunk for part in parts for chunk in part.videos.cast(pa.large_string()).chunks]
        links, firsts = np.unique(links, return_index=True)
        return cls(links[1:], pa.chunked_array(chunks, pa.large_string()).take(arrow_numbers(firsts[1:] - 1)))

    @classmethod
    def stored(cls, store: Store) -> Self:
        with suppress(FileNotFoundError, NotADirectoryError), store.if_shown():
            data = store.read(NAMES_FILE)
            try:
                table = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True).read()
                return cls(np.from_dlpack(table["link"].combine_chunks()), table["video"])
            except (pa.ArrowException, OSError, KeyError):
                raise DatasetError(f"{store.url(NAMES_FILE)} is damaged: restore it") from None
        return cls.joined()

    def write(self, store: Store) -> None:
        if not len(self.links):
            return
        table = pa.Table.from_arrays(
            [arrow_numbers(self.links).view(pa.uint64()), self.videos], ["link", "video"]
        )
        with store.create(NAMES_FILE) as file:
            pq.write_table(table, file, compression="zstd", write_page_checksum=True)


class Videos:
    """Every array has a value for each sample of the selection."""

    def __init__(self, reader: Selection) -> None:
        self._reader = reader
        self.media, self.cut = np.zeros((2, len(reader)), np.uint64)
        self._rows = np.zeros(len(reader), np.int64)
        for part, table in self._tables("row", "media_id", "cut_from"):
            self._rows[part] = np.from_dlpack(table["row"].combine_chunks())
            for kind, links, column in ((MEDIA, self.media, table[1]), (CUT, self.cut, table[2])):
                if column.null_count < len(column):
                    links[part] = [link(kind, text) for text in column.to_pylist()]
        self.released = self.media == 0

    @cached_property
    def named(self) -> dict[int, np.ndarray]:
        """The links of the files' names, by their kind."""
        _, plannings = lineage(self._reader)
        firsts, roots = [one.first_row for one in plannings], [one.source.media_root for one in plannings]
        links = np.zeros((len(self._reader), 3), np.uint64)
        for part, table in self._tables("row", "source"):
            links[part] = [
                name_links(source, roots[bisect_right(firsts, row) - 1] if roots else "/")
                for row, source in zip(*table.to_pydict().values(), strict=True)
            ]
        return dict(zip((PATH, STEM, SPELLING), links.T, strict=True))

    def of_released(self, kind: int) -> np.ndarray:
        """The links of a kind of name, for the samples that have no ids."""
        return self.named[kind] * self.released if self.released.any() else np.zeros_like(self.media)

    def links(self, numbers: np.ndarray | slice = slice(None)) -> list[np.ndarray]:
        """What an appended sample would share with these."""
        return [links[numbers] for links in (self.media, self.cut, self.of_released(STEM))]

    @cached_property
    def firsts(self) -> np.ndarray:
        """The number of the earliest sample of the same video."""
        order = np.argsort(self._rows, kind="stable")
        groups = []
        for links in (self.media | self.of_released(PATH), self.cut):
            members = np.flatnonzero(links[order])
            groups.append((members, np.unique(links[order][members], return_inverse=True)[1]))
        roots, before = np.arange(len(order)), None
        while not np.array_equal(roots, before):  # type: ignore[arg-type]
            before = roots.copy()
            for members, group in groups:
                lowest = np.full(len(members), len(order))
                np.minimum.at(lowest, group, roots[members])
                roots[members] = lowest[group]
            roots = roots[roots]
        firsts = np.empty_like(order)
        firsts[order] = order[roots]
        return firsts

    def held_out(self, numbers: np.ndarray, share: float, seed: int) -> np.ndarray:
        """For each of these samples, whether it is in the validation split."""
        names, places = self._names
        used, places = np.unique(places[numbers], return_inverse=True)
        drawing = names if len(used) == len(names) else names.take(arrow_numbers(used))
        return in_val(texts(drawing), share, seed)[places]

    def names_for(self, numbers: np.ndarray | None) -> Names:
        """What a copy must store to name these samples' videos as they are named here, or all videos."""
        if numbers is not None and not (len(self._stored.links) or self.released.any() or self.cut.any()):
            return Names.joined()
        order = np.argsort(self._rows, kind="stable")
        order = order if numbers is None else order[np.isin(self.firsts, self.firsts[numbers])[order]]
        names, places = self._names
        parts = [self._stored]
        for links in (self.media, self.cut, *map(self.of_released, (PATH, STEM, SPELLING))):
            some = order[links[order] != 0]
            parts.append(Names(links[some], names.take(arrow_numbers(places[some]))))
        return Names.joined(parts)

    def named_after(self, copies: np.ndarray, kept: np.ndarray) -> Names:
        """A video that has nothing but these copies takes the name of the one that is kept for its first."""
        alone = ~np.isin(self.firsts[copies], np.delete(self.firsts, copies))
        copies, kept = copies[alone], kept[alone]
        _, first, which = np.unique(self.firsts[copies], return_index=True, return_inverse=True)
        names, places = self._names
        videos = names.take(arrow_numbers(places[kept[first][which]]))
        return Names.joined([Names(links, videos) for links in self.links(copies)])

    @cached_property
    def _stored(self) -> Names:
        return Names.stored(self._reader.whole.store)

    @cached_property
    def _names(self) -> tuple[pa.ChunkedArray, np.ndarray]:
        """Some names, and the place among them of each sample's video."""
        is_first, chunks = self.firsts == np.arange(len(self.firsts)), []
        for part, table in self._tables("cut_from", "media_id", *["source"] * bool(self.released.any())):
            found = table.take(arrow_numbers(np.flatnonzero(is_first[part]))).to_pydict().values()
            own = [cut or media or _spelling(*source) for cut, media, *source in zip(*found, strict=True)]
            chunks.append(pa.array(own, pa.large_string()))
        stored = self._stored
        names = pa.chunked_array([*stored.videos.chunks, *chunks], pa.large_string())
        places = (len(stored.links) + np.cumsum(is_first) - 1)[self.firsts]
        if not len(stored.links) and not self.released.any():
            return names, places

        order = np.argsort(self._rows, kind="stable")

        def follow(known: np.ndarray) -> np.ndarray:
            """A video takes the place of its earliest sample that has one here."""
            some = order[known[order] >= 0]
            videos, earliest = np.unique(self.firsts[some], return_index=True)
            places[videos] = known[some[earliest]]
            return places[self.firsts]

        places = follow(places_in(stored.links, self.of_released(PATH)))
        known = np.full(len(places), -1)
        if self.released.any() or (stored.links & 1).any():
            for kind in (SPELLING, STEM):  # Each kind that is tried overrules those before it.
                old = order[self.released[order]]
                links, firsts = np.unique(np.append(stored.links, self.named[kind][old]), return_index=True)
                theirs = np.append(np.arange(len(stored.links)), places[old])[firsts]
                at = places_in(links, self.named[kind] * ~self.released)
                known = np.where(at >= 0, theirs[at], known)
        for links in (self.cut, self.media):
            known = np.where((at := places_in(stored.links, links)) >= 0, at, known)
        return names, follow(known)

    def _tables(self, *fields: str) -> Iterator[tuple[slice, pa.Table]]:
        reader = self._reader
        tables = ahead(reader, lambda shard: reader.columns(shard, fields), reader.shards)
        return zip(map(slice, reader.starts, reader.starts[1:]), tables, strict=True)


def _spelling(source: str) -> str:
    return _without_span(posixpath.normpath(source.replace("\\", "/")))


def _without_span(name: str) -> str:
    """A camera names a file by its date and time, which look like the seconds of a span."""
    if not (span := _SPAN.search(name)):
        return name
    start, end = int(span[1]), int(span[2])
    is_moment = _MOMENT.match(span[0]) and start >= 10_000 and end - start != 10
    return name if is_moment else name[: span.start()]
