"""Copies by their pixels: hashes propose, thumbs sort out, and a close look at the stored frames decides."""

import tempfile
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from prep.copies.duplicates import Looks, candidates, groups
from prep.copies.likeness import (
    FRAMES,
    SKETCH,
    THUMB,
    Picture,
    intactness,
    roughly_alike,
    same_picture,
    sketch,
)
from prep.dataset.reader import Selection, ahead
from prep.dataset.sample import Sample
from prep.dataset.table import SampleRow
from prep.progress import Progress, Stage
from prep.recipe import Recipe

_READ_ALL_UP_TO = 2000  # frames, which take seconds. Then no copy hides behind a weak hash.
_CLOSE_LOOKS = 3  # for a sample, so that thousands of slides of one design take linear time
_HELD = 8  # pictures, which spares a small group its second reads
_THUMB_BYTES = 3 * THUMB**2
_MAX_UNCONFIRMED_BITS = 40  # of 256; unrelated pictures differ in about 128


class Side(NamedTuple):
    reader: Selection
    numbers: np.ndarray
    looks: Looks  # of those samples

    def picture(self, place: int, square: bool) -> Picture:
        return Picture.read(self.reader, self.reader.sample(int(self.numbers[place])), square)


def keepers_within(side: Side, tiers: np.ndarray, sizes: np.ndarray, progress: Progress) -> np.ndarray:
    """For each sample, the place of the kept one that it matches, or its own.

    Those of lower `tiers` are kept first, and then those with larger files and less damage.
    """
    keepers = np.arange(len(side.numbers))

    def read(place: int) -> Picture:
        return side.picture(place, square=False)

    def compare(places: np.ndarray, stage: Stage) -> None:
        with closing(_Group(side.reader, places, read, stage, len({*tiers[places]}) < len(places))) as group:
            known = np.log(sizes[places]) if (sizes[places] > 0).all() else 0  # A release stored none.
            order = np.lexsort((-group.intactness - known, tiers[places]))
            near = candidates(group.sketches[order], side.looks.duration[places[order]])
            kept = np.arange(len(places))
            for at, others in zip(order.tolist(), near, strict=True):
                # A chain of likenesses leads far, so only a kept sample counts as a match.
                if (match := group.match(at, kept[order[others[others >= 0]]])) >= 0:
                    kept[at] = match
        keepers[places] = places[kept]

    _compare_all(side.reader, _proposed(side.looks, progress), compare, progress)
    return keepers


def matches_among(theirs: Side, ours: Side, progress: Progress) -> np.ndarray:
    """For each of our samples, the place of one of theirs that it matches, or -1. A watermark hides none."""
    count, recipes = len(theirs.numbers), (theirs.reader.recipe, ours.reader.recipe)
    looks, matches = (
        Looks(*map(np.concatenate, zip(theirs.looks, ours.looks, strict=True))),
        np.full(len(ours.numbers), -1),
    )
    square = any(recipe.resize == "crop" for recipe in recipes)

    def read(place: int) -> Picture:
        return theirs.picture(place, square) if place < count else ours.picture(place - count, square)

    def compare(places: np.ndarray, stage: Stage) -> None:
        with closing(_Group(ours.reader, places, read, stage)) as group:
            firsts = int(places.searchsorted(count))
            near = candidates(group.sketches, looks.duration[places], firsts)
            for at, others in enumerate(near[firsts:], firsts):
                if (match := group.match(at, others[others >= 0], marked=True)) >= 0:
                    matches[places[at] - count] = places[match]

    if _hashed_alike(*recipes):
        proposed = _proposed(looks, progress)
    else:
        progress.note(f"{theirs.reader.store.root} has other frames or resizing, so every sample is read.")
        proposed = [np.arange(len(looks.duration))]
    _compare_all(ours.reader, [one for one in proposed if one[0] < count <= one[-1]], compare, progress)
    return matches


class Lookout:
    """As `matches_among`, for samples that come one by one, with the recipe of `ours`."""

    def __init__(self, theirs: Selection, ours: Selection) -> None:
        self._theirs, self._ours = theirs, ours
        self._square = "crop" in (theirs.recipe.resize, ours.recipe.resize)
        self._hashed_alike = _hashed_alike(theirs.recipe, ours.recipe)
        digits, durations = bytearray(), list[float]()
        for shard, start in zip(theirs.shards, theirs.starts, strict=False):
            hashes, lengths = theirs.columns(shard, ["phash", "duration"]).to_pydict().values()
            if not self._hashed_alike:
                hashes = [self._their_picture(start + at).phash() for at in range(shard.samples)]
            digits += bytes.fromhex("".join(hashes))
            durations += lengths
        self.looks = Looks.of(digits, durations)
        self._coarse = self.looks.coarse()

    def sees(self, sample: Sample, row: SampleRow) -> bool:
        """Whether it is a copy of one of theirs."""
        picture = cache(lambda: Picture.read(self._ours, sample, self._square))
        digits = bytes.fromhex(row.phash if self._hashed_alike else picture().phash())
        own = Looks.of(digits, [row.duration])
        near = self.looks.nearest(own, self._coarse).tolist()
        return any(same_picture(picture(), self._their_picture(one), marked=True) for one in near)

    def _their_picture(self, number: int) -> Picture:
        return Picture.read(self._theirs, self._theirs.sample(number), self._square)


class BlindLookout:
    """For a dataset of which only the hashes are left. What looks alike has to count as a copy."""

    def __init__(self, looks: Looks) -> None:
        self._looks, self._coarse = looks, looks.coarse()

    def sees(self, _: Sample, row: SampleRow) -> bool:
        own = Looks.of(bytes.fromhex(row.phash), [row.duration])
        near = self._looks.take(self._looks.nearest(own, self._coarse))
        return bool((near.distance(own) <= _MAX_UNCONFIRMED_BITS).any())


def _hashed_alike(a: Recipe, b: Recipe) -> bool:
    """Whether one source gives about the same hash under both."""
    if any(getattr(a, key) != getattr(b, key) for key in ("frames", "sampling", "fps", "resize")):
        return False
    return a.sampling != "random" and (a.size == b.size or min(a.size, b.size) >= 112)


def _proposed(looks: Looks, progress: Progress) -> list[np.ndarray]:
    if 0 < np.where(looks.duration > 0, FRAMES, 1).sum() <= _READ_ALL_UP_TO:
        return [np.arange(len(looks.duration))]
    with progress.stage("Comparing hashes", "samples", len(looks.duration)):
        return list(groups(looks))


def _compare_all(
    reader: Selection,
    found: list[np.ndarray],
    compare: Callable[[np.ndarray, Stage], None],
    progress: Progress,
) -> None:
    # A sample counts once when it is read, and once when it is judged.
    with progress.stage("Comparing pictures", "steps", 2 * sum(map(len, found))) as stage:
        for _ in ahead(reader, lambda places: compare(places, stage), found):
            pass


class _Group:
    """Samples whose hashes are near, numbered from 0. A large group's thumbs wait in a temporary file."""

    def __init__(
        self,
        reader: Selection,
        places: np.ndarray,
        read: Callable[[int], Picture],
        stage: Stage,
        tied: bool = False,
    ) -> None:
        self._picture, self._stage = lru_cache(_HELD)(lambda at: read(int(places[at]))), stage
        self._thumbs = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115
        self.sketches = np.empty((len(places), 2, SKETCH), np.float16)
        self.intactness, self._detail = np.zeros((2, len(places)), np.float32)

        def glance(at: int) -> bytes:
            picture = self._picture(at)
            self.sketches[at], self._detail[at] = sketch(thumb := picture.thumb()), picture.detail
            self.intactness[at] = intactness(picture, thumb) if tied else 0
            return thumb.tobytes()

        every = range(len(places))
        for thumb in stage.counting(
            ahead(reader, glance, every) if len(every) > _HELD else map(glance, every)
        ):
            self._thumbs.write(thumb)

    def close(self) -> None:
        self._thumbs.close()

    def match(self, at: int, others: np.ndarray, marked: bool = False) -> int:
        """The first of `others` that shows the same picture, or -1."""
        self._stage.done += 1
        if not len(others := np.array([*dict.fromkeys(others.tolist())], int)):
            return -1
        detail = self._detail[others].clip(max=self._detail[at])
        worth = roughly_alike(self._thumbs_of([at])[0], self._thumbs_of(others.tolist()), detail)
        worth[0] |= marked
        for other in others[worth][:_CLOSE_LOOKS].tolist():
            if same_picture(self._picture(at), self._picture(other), marked):
                return other
        return -1

    def _thumbs_of(self, members: Iterable[int]) -> np.ndarray:
        data = bytearray()
        for at in members:
            self._thumbs.seek(at * _THUMB_BYTES)
            data += self._thumbs.read(_THUMB_BYTES)
        return np.frombuffer(data, np.uint8).reshape(-1, 3, THUMB, THUMB)
