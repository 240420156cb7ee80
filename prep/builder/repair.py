"""Mending shards that are damaged, or that have lost their receipt.

Their sound samples are copied and not decoded again, since their media may be gone or changed. The others are
made again, but only from the media that they were made from.
"""

import io
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any
from zlib import crc32

import numpy as np

from prep.builder.plan.namesakes import same_look
from prep.builder.plan.stored import Plan
from prep.builder.plan.tasks import BuiltSample, MediaTask, PlannedSample, sample_counts
from prep.builder.receipts import MEDIA, BuildState, Remains, media_key
from prep.builder.runner import Outcomes
from prep.dataset.info import shard_files
from prep.dataset.reader import read_checked
from prep.dataset.sample import checked_sample
from prep.dataset.table import decode_table
from prep.dataset.tar import sample_key
from prep.dataset.writer import ShardWriter
from prep.errors import DatasetError, MediaError, PrepError, Reason
from prep.manifest.rows import Rejection
from prep.media.identity import Identity, file_stamp, media_id
from prep.media.ref import MediaRef
from prep.media.store import Store
from prep.progress import Progress
from prep.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from prep.builder.assemble import Assembler

_AT_ONCE = 32  # each shard holds files open until its last sample has come
# A published shard keeps its checksum, which annotations and resumed loaders go by.
_LEFT_OUT = MediaError(Reason.MISSING, "it could not be read when its shard was first written")
_ANOTHER = MediaError(Reason.MISSING, "it is not the media that its sample was made from")


def mended(
    plan: Plan,
    state: BuildState,
    run: Callable[[list[MediaTask]], Outcomes],
    assembler: "Assembler",
    tokenizer: Tokenizer,
    progress: Progress,
) -> Iterator[tuple[MediaTask, PlannedSample, Any]]:
    """The outcome of each sample of the shards that are replaced."""
    damaged, size, kept = iter(state.replaced), plan.settings.recipe.shard_size, 0
    while group := list(islice(damaged, _AT_ONCE)):
        old = {n: OldShard(plan.store, n, state.replaced[n], state.pending[n]) for n in group}
        assembler.replacing.update(old)
        rest = []
        for task in plan.tasks(old):
            left = []
            for sample in task.items:
                if found := old[sample.position // size].sound(task.subject, sample, tokenizer):
                    kept += 1
                    yield task, sample, found
                else:
                    left.append(sample)
            rest += [task._replace(items=left)] * bool(left)
        for task, sample, result in run(rest):
            if isinstance(result, BuiltSample) and assembler.admits(result):
                result = old[sample.position // size].checked(result)
            yield task, sample, result
    if kept:
        progress.tell(f"{kept:,} sound samples were taken over from the shards that were there.")


def not_mended(store: Store, refusals: dict[int, str]) -> PrepError:
    number = min(refusals)
    others = f" So are {len(refusals) - 1:,} more shards." * (len(refusals) > 1)
    return PrepError(
        f"{store.url(shard_files(number)[0])} is left as it was, because {refusals[number]}.{others}"
        " Bring the media back, and run the same command. Or give the shard up: remove its tar, index and"
        " table, build again, and add its rows with --retry-rejected when their media is found"
    )


class OldShard:
    def __init__(self, store: Store, number: int, remains: Remains, planned: int) -> None:
        self._store, (self._tar, index, table) = store, shard_files(number)
        self._known = known = remains.shard
        entries = self._load(
            index, known and known.index_sha256, lambda data: np.load(io.BytesIO(data)).tolist()
        )
        self._entries = {entry[0].decode(): entry for entry in entries}
        self._rows = {row.key: row for row in self._load(table, known and known.table_sha256, decode_table)}
        self._media = {row: found for row, *found in np.frombuffer(remains.media, MEDIA).tolist()}
        self._keys = self._entries.keys() | self._rows.keys()
        self._count = 0 if remains.given_up else len(self._keys) or (known.samples if known else planned)
        self._is_proven = True  # each sample that was made again was shown to be of the same media
        self._last_stamp: tuple[MediaRef | None, int] = None, 0

    def sound(self, media: MediaRef, sample: PlannedSample, tokenizer: Tokenizer) -> BuiltSample | None:
        if (row := self._rows.get(sample.key)) and sample.key in self._entries:
            name, offset, size, checksum = self._entries[sample.key]
            with suppress(FileNotFoundError, DatasetError):
                packed = self._store.read_range(self._tar, offset, size)
                checked_sample(self._tar, name, packed, size, checksum)
                counts = sample_counts(tokenizer.encode(list(filter(None, sample.captions))).counts())
                identity = (
                    Identity(row.media_id, self._stamp(media, row.row, row.media_id))
                    if row.media_id
                    else None
                )
                return BuiltSample(packed, row, counts, identity)
        return None

    def checked(self, built: BuiltSample) -> BuiltSample | MediaError:
        """A sample that was made again, unless the shard had none there, or one of other media."""
        new, old = built.row, self._rows.get(built.row.key)
        if self._known and self._keys and new.key not in self._keys:
            return _LEFT_OUT
        if new.media_id and new.row in self._media:
            stamp, key = self._media[new.row]
            built, is_same = (
                built._replace(identity=Identity(new.media_id, stamp)),
                media_key(new.media_id) == key,
            )
        elif old and old.media_id:
            is_same = old.media_id == new.media_id
        elif new.key in self._entries:
            is_same = self._entries[new.key][3] == crc32(built.packed)
        else:
            is_same, self._is_proven = not old or same_look(old, new), False
        return built if is_same else _ANOTHER

    def refusal(
        self, keys: Collection[str], rejections: list[Rejection], new: ShardWriter | None
    ) -> str | None:
        """Why a replacement with these samples must not take its place."""
        lost = self._keys - set(keys)
        if count := len(lost) or max(self._count - len(keys), 0):
            at_fault = (
                one for one in rejections if one.record and sample_key(one.row, one.record.clip or 0) in lost
            )
            cause = next(at_fault, rejections[0] if rejections else None)
            return f"{count:,} of its samples cannot be made again" + (f" ({cause.message})" if cause else "")
        if not self._is_proven and self._known and new and new.sha256() != self._known.sha256:
            return "some of its media has changed, and nothing is left of the shard that says which"
        return None

    def _stamp(self, media: MediaRef, row: int, known_id: str) -> int:
        """The receipt's. Without one, the file's, if that is the same media."""
        if row in self._media:
            return self._media[row][0]
        if self._last_stamp[0] != media:
            self._last_stamp = media, 0
            if not media.member and (stamp := file_stamp(media.location)):
                with suppress(OSError), open(media.location, "rb") as file:
                    self._last_stamp = media, stamp * (media_id(file) == known_id)
        return self._last_stamp[1]

    def _load(self, name: str, sha256: Any, parse: Callable[[bytes], list[Any]]) -> list[Any]:
        try:
            data = read_checked(self._store, name, sha256) if sha256 else self._store.read(name)
        except (FileNotFoundError, DatasetError):
            return []
        with suppress(Exception):  # each library has its own errors for a damaged file
            return parse(data)
        return []
