"""Which samples are copies of others, in their own dataset or in another, and the record of those pairs."""

from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from prep.curate.duplicates import Looks, find_among, find_copies
from prep.curate.neighbours import Neighbours, Vectors
from prep.curate.sides import video_ids
from prep.curate.table import SampleTable
from prep.dataset.annotations import embeddings, find_embeddings, model_name
from prep.dataset.reader import DatasetReader
from prep.errors import UsageError

# What `--similar auto` stands for. The benchmark area `copies` measures them.
MEASURED_COSINES = {
    "facebook/dinov2-small": 0.85,
    "google/siglip-base-patch16-224": 0.93,
}
LOOK_COLUMNS = ("phash", "brightness", "duration", "width", "height")
_PAIRS = pa.schema(
    [(name, pa.string()) for name in ("key", "source", "step", "dataset", "match", "match_source", "by")]
    + [("distance", pa.int16()), ("cosine", pa.float32())]
)
_SHAPING = {"frames", "sampling", "fps", "resize"}  # the keys of a recipe that a hash depends on
_PIXELS = _SHAPING | {"size", "crop", "interpolation", "tonemap"}


class Similarity(NamedTuple):
    model: str
    cosine: float
    not_in_cosine: float


class Matches(NamedTuple):
    by: Literal["source", "hash", "embedding"]
    numbers: np.ndarray  # of the samples to drop
    matches: np.ndarray  # what each is a copy of
    measures: np.ndarray  # the bits in which their hashes differ, or their cosine

    def only(self, chosen: np.ndarray) -> "Matches":
        return Matches(self.by, self.numbers[chosen], self.matches[chosen], self.measures[chosen])


def similarity(reader: DatasetReader, similar: float | str | None, model: str | None) -> Similarity | None:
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
    cosine = MEASURED_COSINES[name] if similar == "auto" else float(similar)
    return Similarity(name, cosine, cosine)


def copies_within(
    table: SampleTable, numbers: np.ndarray, similar: Similarity | None, ranks: np.ndarray | None = None
) -> list[Matches]:
    """The copy with the most pixels stays, and of those the first in `numbers`. Every match stays."""
    table.load(LOOK_COLUMNS)
    numbers = numbers[np.argsort(-table.ranks("--dedup", "width * height")[numbers], kind="stable")]
    if ranks is not None:
        numbers = numbers[np.argsort(-ranks[numbers], kind="stable")]
    with table.progress.stage("Comparing hashes", "samples", len(numbers)):
        looks = _looks(table).take(numbers)
        originals = find_copies(looks)
    copies = np.flatnonzero(originals != np.arange(len(numbers)))
    by_hash = Matches(
        "hash", numbers[copies], numbers[originals[copies]], looks.distance(copies, originals[copies])
    )
    if similar is None:
        return [by_hash]

    index = Neighbours(_vectors(table, similar), numbers, similar.cosine)
    with table.progress.stage("Comparing embeddings", "samples", len(numbers) - len(copies)) as stage:
        left = np.delete(numbers, copies)
        first = Matches("embedding", left, *index.keep(left, stage))
        first = first.only(first.matches >= 0)
        # A copy whose original has just gone must match one that stays, or stay itself.
        orphaned = np.isin(by_hash.matches, first.numbers)
        left = by_hash.numbers[orphaned]
        second = Matches("embedding", left, *index.keep(left, stage))
    return [by_hash.only(~orphaned), first, second.only(second.matches >= 0)]


def copies_in(
    other: SampleTable,
    table: SampleTable,
    numbers: np.ndarray,
    similar: Similarity | None,
    theirs: np.ndarray | None = None,
) -> list[Matches]:
    """Those of `numbers` that `other` has too: as any part of the same video, or as a copy."""
    count, found = len(other.reader), []
    if other.reader.recipe.model_dump(include=_SHAPING) != table.reader.recipe.model_dump(include=_SHAPING):
        table.progress.tell(
            f"{other.reader.store.root} has other frames, sampling or resizing, so hashes will miss"
            f" most copies.{' --similar finds them.' * (similar is None)}"
        )
    for one in (other, table):
        one.load(["row", "source", *LOOK_COLUMNS[:3]])
    videos, firsts = np.unique(video_ids(other), return_index=True)
    ours = video_ids(table)[numbers]
    places = videos.searchsorted(ours).clip(max=len(videos) - 1)
    same = videos[places] == ours
    looks = Looks(*map(np.concatenate, zip(_looks(other), _looks(table), strict=True)))
    if other.reader.recipe.model_dump(include=_PIXELS) == table.reader.recipe.model_dump(include=_PIXELS):
        # Tables that hold their pictures may each have a 0.png. One picture would have one hash here.
        at = np.flatnonzero(same & (looks.duration[count + numbers] == 0))
        same[at] = looks.match(count + numbers[at], firsts[places[at]])
    found.append(Matches("source", numbers, firsts[places], np.zeros(len(numbers))).only(same))
    numbers = numbers[~same]

    with table.progress.stage("Comparing hashes", "samples", len(numbers)):
        theirs = np.arange(count) if theirs is None else theirs
        matches = find_among(looks.take(np.concatenate([theirs, count + numbers])), len(theirs))
        matches = np.where(matches < 0, -1, theirs[matches])
    distances = looks.distance(count + numbers, matches)
    found.append(Matches("hash", numbers, matches, distances).only(matches >= 0))
    numbers = numbers[matches < 0]

    if similar:
        index = Neighbours(_vectors(other, similar), theirs, similar.not_in_cosine)
        with table.progress.stage("Comparing embeddings", "samples", len(numbers)) as stage:
            index.add(theirs)
            near = Matches("embedding", numbers, *index.find(_vectors(table, similar), numbers, stage))
        found.append(near.only(near.matches >= 0))
    return found


def pairs(step: str, table: SampleTable, other: SampleTable, found: list[Matches]) -> pa.Table:
    """A row for each dropped sample, with the sample of `other` that it matched."""
    parts = [no_pairs()]
    for by, numbers, matches, measures in (one for one in found if len(one.numbers)):
        step_, dataset, by_ = (pa.repeat(text, len(numbers)) for text in (step, other.reader.store.root, by))
        columns = [*_names(table, numbers), step_, dataset, *_names(other, matches), by_]
        columns += [measures if by == kind else pa.nulls(len(numbers)) for kind in ("hash", "embedding")]
        parts.append(pa.table(columns, _PAIRS.names).cast(_PAIRS))
    return pa.concat_tables(parts)


def no_pairs() -> pa.Table:
    return pa.Table.from_batches([], _PAIRS)


def _names(table: SampleTable, numbers: np.ndarray) -> list[pa.ChunkedArray]:
    rising, places = np.unique(numbers, return_inverse=True)
    return table.arrow(["key", "source"], rising).take(places).columns


def _looks(table: SampleTable) -> Looks:
    digits = bytearray()
    for batch in table.batches("phash"):
        digits += bytes.fromhex("".join(batch[0].to_pylist()))
    brightness, duration = (table.ranks("--dedup", name) for name in ("brightness", "duration"))
    return Looks(np.frombuffer(digits, np.uint64).reshape(-1, 4), brightness, duration)


def _vectors(table: SampleTable, similar: Similarity) -> Vectors:
    with table.progress.stage("Reading embeddings", "shards", len(table.reader.shards)) as stage:
        return Vectors(stage.counting(embeddings(table.reader, similar.model)[1]))
