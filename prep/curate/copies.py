"""Which samples are copies of others, in their own dataset or in another, and the record of those pairs."""

from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from prep.columns.table import SampleTable
from prep.copies.confirm import Side, keepers_within, matches_among
from prep.copies.crops import share_a_picture
from prep.copies.duplicates import Looks
from prep.copies.likeness import LOSSLESS, Picture
from prep.copies.neighbours import Neighbours, Vectors
from prep.dataset.embeddings import embeddings, find_embeddings
from prep.dataset.origin import model_name
from prep.dataset.reader import Selection, ahead
from prep.errors import UsageError

# What `--similar auto` stands for, with `--dedup` and with `--not-in`. docs/comparing.md has the figures.
# SigLIP's come from 68 pictures. It gave different dogs over 0.95, and a dog and its own crop from 0.9 up.
MEASURED_COSINES = {
    "facebook/dinov2-small": (0.88, 0.82),
    "google/siglip-base-patch16-224": (0.96, 0.9),
}
_MARGIN, _NOT_IN_MARGIN = 0.2, 0.5  # by which its matches must stand out
LOOK_COLUMNS = ("phash", "duration", "width", "height", "start", "end", "source", "media_id", "media_bytes")
# A drawing's JPEG is often larger than its PNG, and never better.
_MERITS = ("width * height", f"regexp_matches(source, '{LOSSLESS}', 'i')::INT")
_PAIRS = pa.schema(
    [(name, pa.string()) for name in ("key", "source", "step", "dataset", "match", "match_source", "by")]
    + [("distance", pa.int16()), ("cosine", pa.float32())]
    + [(name, pa.list_(pa.string())) for name in ("captions", "match_captions")]
)


class Similarity(NamedTuple):
    model: str
    cosine: float
    not_in_cosine: float
    auto: bool


class Matches(NamedTuple):
    by: Literal["source", "media", "hash", "embedding"]
    numbers: np.ndarray  # of the samples to drop
    matches: np.ndarray  # what each is a copy of
    measures: np.ndarray  # the bits in which their hashes differ, or their cosine

    def only(self, chosen: np.ndarray) -> "Matches":
        return Matches(self.by, self.numbers[chosen], self.matches[chosen], self.measures[chosen])


def similarity(reader: Selection, similar: float | str | None, model: str | None) -> Similarity | None:
    """What the options `--similar` and `--model` ask for."""
    if similar is None:
        if model is not None:
            raise UsageError("--model chooses the embeddings for --similar, which is not given")
        return None
    if similar != "auto":
        try:
            if not 0.1 <= (similar := float(similar)) <= 1:
                raise ValueError
        except ValueError:
            raise UsageError(
                f"--similar is {similar!r}; it must be a cosine from 0.1 to 1, or auto"
            ) from None
    name = model_name(find_embeddings(reader, model)[1])
    if similar == "auto" and name not in MEASURED_COSINES:
        raise UsageError(
            f"--similar auto knows {', '.join(MEASURED_COSINES)}, and not {name}: give a cosine."
            " `prep report --similar COSINE` shows what it matches"
        )
    return Similarity(
        name, *(MEASURED_COSINES[name] if similar == "auto" else (float(similar),) * 2), similar == "auto"
    )


def copies_within(
    table: SampleTable, numbers: np.ndarray, similar: Similarity | None, ranks: np.ndarray | None = None
) -> list[Matches]:
    """Every match stays. It is the copy with the highest of `ranks`, and of equals the best picture."""
    table.load(LOOK_COLUMNS)
    merits = [table.ranks("--dedup", merit) for merit in _MERITS]
    worth = np.array([-one[numbers] for one in (merits if ranks is None else [ranks, *merits])])
    worth[np.isnan(worth)] = np.inf
    order = np.lexsort(worth[::-1])
    numbers, worth = numbers[order], worth[:, order]
    tiers = np.cumsum(np.append(True, (worth[:, 1:] != worth[:, :-1]).any(axis=0)))

    media = table.groups("--dedup", 'coalesce(media_id, number::VARCHAR) || (start, "end")::VARCHAR')
    _, firsts, kinds = np.unique(media[numbers], return_index=True, return_inverse=True)
    twins, unique = firsts[kinds], np.sort(firsts)
    looks, keepers = _looks(table), np.arange(len(numbers))
    side = Side(table.reader, numbers[unique], looks.take(numbers[unique]))
    sizes = table.ranks("--dedup", "media_bytes")[side.numbers]
    keepers[unique] = unique[keepers_within(side, tiers[unique], sizes, table.progress)]
    keepers = keepers[twins]
    found = []
    for by, chosen in (("media", keepers == twins), ("hash", keepers != twins)):
        at = np.flatnonzero(chosen & (keepers != np.arange(len(numbers))))
        copies, matches = numbers[at], numbers[keepers[at]]
        found.append(Matches(by, copies, matches, looks.take(copies).distance(looks.take(matches))))  # type: ignore[arg-type]
    if similar is None:
        return found

    index = Neighbours(_vectors(table, similar), numbers, similar.cosine)
    left = numbers[keepers == np.arange(len(numbers))]
    with table.progress.stage("Comparing embeddings", "samples", len(left)) as stage:
        if similar.auto:
            index.stand_out(left, _MARGIN)
        first = Matches("embedding", left, *index.keep(left, stage))
        first = _confirmed(first, table, table, similar)
        # A copy whose original has just gone must match one that stays, or stay itself.
        left = numbers[np.isin(numbers[keepers], first.numbers) & (keepers != np.arange(len(numbers)))]
        second = _confirmed(Matches("embedding", left, *index.keep(left, stage)), table, table, similar)
    found = [one.only(~np.isin(one.numbers, left)) for one in found]
    return [*found, first, second]


def copies_in(
    other: SampleTable,
    table: SampleTable,
    numbers: np.ndarray,
    similar: Similarity | None,
    theirs: np.ndarray | None = None,
) -> list[Matches]:
    """Those of `numbers` that are copies of a sample of `other`, or of those numbered `theirs`."""
    theirs = np.arange(len(other.reader)) if theirs is None else theirs
    for one in (other, table):
        one.load(LOOK_COLUMNS[:2])
    looks, their_looks = _looks(table).take(numbers), _looks(other).take(theirs)
    sides = Side(other.reader, theirs, their_looks), Side(table.reader, numbers, looks)
    matches = matches_among(*sides, table.progress)
    distances = looks.distance(their_looks.take(matches))
    found = [Matches("hash", numbers, theirs[matches], distances).only(matches >= 0)]
    numbers = numbers[matches < 0]

    if similar:
        index = Neighbours(_vectors(other, similar), theirs, similar.not_in_cosine)
        with table.progress.stage("Comparing embeddings", "samples", len(numbers)) as stage:
            index.add(theirs)
            if similar.auto:
                index.stand_out(theirs, _NOT_IN_MARGIN)
            near = Matches("embedding", numbers, *index.find(_vectors(table, similar), numbers, stage))
        found.append(_confirmed(near, table, other, similar))
    return found


def _confirmed(found: Matches, table: SampleTable, other: SampleTable, similar: Similarity) -> Matches:
    """Those that have a match. A model also finds look-alikes, so under `auto` stills must share pixels."""
    found, readers = found.only(found.matches >= 0), (table.reader, other.reader)
    if not similar.auto:
        return found

    def holds(pair: tuple[int, int]) -> bool:
        samples = [reader.sample(number) for reader, number in zip(readers, pair, strict=True)]
        if any(sample.description()["fps"] for sample in samples):
            return True
        return share_a_picture(*map(Picture.read, readers, samples, (True, True)))

    both = list(zip(found.numbers.tolist(), found.matches.tolist(), strict=True))
    with table.progress.stage("Comparing pictures", "pairs", len(both)) as stage:
        return found.only(np.fromiter(stage.counting(ahead(table.reader, holds, both)), bool))


def pairs(step: str, table: SampleTable, other: SampleTable, found: list[Matches]) -> pa.Table:
    """A row for each dropped sample, with the sample of `other` that it matched."""
    parts = [no_pairs()]
    for by, numbers, matches, measures in (one for one in found if len(one.numbers)):
        step_, dataset, by_ = (pa.repeat(text, len(numbers)) for text in (step, other.reader.store.root, by))
        (*names, captions), (*their_names, their_captions) = _names(table, numbers), _names(other, matches)
        columns = [*names, step_, dataset, *their_names, by_]
        columns += [measures if by == kind else pa.nulls(len(numbers)) for kind in ("hash", "embedding")]
        parts.append(pa.table([*columns, captions, their_captions], _PAIRS.names).cast(_PAIRS))
    return pa.concat_tables(parts)


def no_pairs() -> pa.Table:
    return pa.Table.from_batches([], _PAIRS)


def _names(table: SampleTable, numbers: np.ndarray) -> list[pa.ChunkedArray]:
    """Keys, sources and captions. The table has the first caption, so only samples with more are read."""
    rising, places = np.unique(numbers, return_inverse=True)
    rows, reader = table.arrow(["key", "source", "caption", "captions"], rising), table.reader

    def captions(cells: tuple[int, str, int]) -> list[str]:
        number, first, count = cells
        return reader.sample(number).description()["captions"] if count > 1 else [first] * count

    cells = list(zip(rising.tolist(), rows["caption"].to_pylist(), rows["captions"].to_pylist(), strict=True))
    texts = pa.array(ahead(reader, captions, cells), _PAIRS.field("captions").type)
    return rows.select(["key", "source"]).append_column("captions", texts).take(places).columns


def _looks(table: SampleTable) -> Looks:
    digits = bytearray()
    for batch in table.batches("phash"):
        digits += bytes.fromhex("".join(batch[0].to_pylist()))
    return Looks.of(digits, table.ranks("--dedup", "duration"))


def _vectors(table: SampleTable, similar: Similarity) -> Vectors:
    with table.progress.stage("Reading embeddings", "shards", len(table.reader.shards)) as stage:
        return Vectors(stage.counting(embeddings(table.reader, similar.model)[1]))
