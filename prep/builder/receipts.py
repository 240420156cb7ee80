"""How far a build has come. A receipt is written after a shard's files, and marks the shard as done."""

import base64
import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from prep.builder.plan import upgrade
from prep.builder.plan.stored import Plan
from prep.dataset.commit import published_info
from prep.dataset.info import SHARD_FOLDERS, ShardInfo, shard_files, shard_name
from prep.dataset.verify import DAMAGE_FOLDER, check_shard
from prep.errors import DatasetError, Reason
from prep.manifest.rows import Rejection
from prep.media.store import Store, draft_of
from prep.values import Part

FOLDER = "receipts"
FILES = r"\d{6,}\.json"
# For each row that was built, or kept out of a selection: what its media was.
MEDIA = np.dtype([("row", "<u4"), ("stamp", "<u4"), ("media", "<u8")])


def media_key(media_id: str) -> int:
    return int(media_id[:16], 16)


class Receipt(NamedTuple):
    shard: ShardInfo | None  # None when every sample was rejected
    counts: dict[str, int]
    versions: dict[str, str]
    rejections: list[Rejection]
    planning: int  # the newest one at the time: any later retry has taken the rejections over
    media: bytes  # of `MEDIA`


class RejectionTally:
    def __init__(self) -> None:
        self.reasons: Counter[Reason] = Counter()
        self.count = 0
        self._first: dict[Reason, Rejection] = {}
        self.any_can_pass = False

    def add(self, rejection: Rejection) -> None:
        self.reasons[rejection.reason] += 1
        self.count += 1
        self._first.setdefault(rejection.reason, rejection)
        self.any_can_pass |= rejection.can_pass

    @property
    def commonest(self) -> Reason:
        return self.reasons.most_common(1)[0][0]

    def describe(self) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.reasons.most_common())
        example = self._first[self.commonest]
        return f"{self.count:,} rejected ({reasons}). Row {example.row}: {example.message}."


class Remains(NamedTuple):
    """What is known of a shard that was written once, and has to be written again."""

    shard: ShardInfo | None
    media: bytes  # its receipt's
    given_up: bool  # all its files are gone, so it may lose the samples whose media is


@dataclass
class BuildState:
    pending: dict[int, int]  # the planned samples of each shard that this part has still to build
    replaced: dict[int, Remains]  # those of them that exist or existed in some form
    done: int  # planned samples in this part's finished shards
    built: int  # the samples that those shards hold
    captions: int  # in all samples, built or to be built
    any_built: bool
    rejections: RejectionTally
    leftovers: list[str]  # drafts of this part's shards, and notes of damage that is not there

    @property
    def planned(self) -> int:
        return self.done + sum(self.pending.values())


def receipt_file(number: int) -> str:
    return f"{FOLDER}/{number:06d}.json"


def write_receipt(store: Store, number: int, receipt: Receipt) -> None:
    fields = receipt._asdict() | {
        "shard": receipt.shard and receipt.shard.model_dump(),
        "rejections": [rejection.stored() for rejection in receipt.rejections],
        "media": base64.b64encode(receipt.media).decode(),
    }
    store.write(receipt_file(number), json.dumps(fields | {"sha256": _digest(fields)}).encode())


def numbers_with_receipts(plan: Plan) -> list[int]:
    names = {f"{FOLDER}/{name}" for name in plan.store.sizes(FOLDER)}
    return [number for number in range(plan.shard_count) if receipt_file(number) in names]


def numbered_files(store: Store, folder: str, form: str) -> dict[str, int]:
    """The shard number of each file in the folder whose name has this form."""
    return {name: int(name.partition(".")[0]) for name in store.sizes(folder) if re.fullmatch(form, name)}


def written_numbers(store: Store) -> set[int]:
    """Of all shards that have a receipt, or a tar with its index, whatever the plan says."""
    tars, indexes = (numbered_files(store, folder, SHARD_FOLDERS[folder]) for folder in ("shards", "indexes"))
    return {*numbered_files(store, FOLDER, FILES).values()} | ({*tars.values()} & {*indexes.values()})


def all_receipts(plan: Plan, strict: bool = True) -> Iterator[Receipt]:
    """Unless `strict`, damaged ones are passed over."""
    numbers = numbers_with_receipts(plan)
    for number, receipt in zip(numbers, _read(plan.store, numbers), strict=True):
        if receipt:
            yield receipt
        elif strict:
            raise DatasetError(f"{plan.store.url(receipt_file(number))} is damaged: run the build again")


def standing_rejections(plan: Plan, strict: bool = True) -> Iterator[Rejection]:
    """All that is rejected so far, and has not been retried."""
    yield from _rejected_in_planning(plan)
    for receipt in all_receipts(plan, strict):
        yield from (one for one in receipt.rejections if plan.stands(one, receipt.planning))


def seen_rows(plan: Plan) -> list[np.ndarray]:
    """What each planning noted of its rows, with what their media then turned out to be."""
    found = np.zeros(plan.rows + 1, MEDIA)

    def note(rejections: Iterable[Rejection]) -> None:
        for row, *_, identity in (one for one in rejections if not one.can_pass):
            if identity:
                found[row] = row, identity.stamp, media_key(identity.media_id)

    note(_rejected_in_planning(plan))
    for receipt in all_receipts(plan, strict=False):
        note(receipt.rejections)
        built = np.frombuffer(receipt.media, MEDIA)
        found[built["row"]] = built
    seen = list(map(plan.seen, plan.plannings))
    for rows in seen:
        unread = np.flatnonzero((rows["media"] == 0) & (rows["text"] > upgrade.NAME_ONLY))
        for field in ("stamp", "media"):
            rows[field][unread] = found[field][np.minimum(rows["row"][unread], plan.rows)]
    return seen


def read_state(plan: Plan, part: Part) -> BuildState:
    store, tally = plan.store, RejectionTally()
    sizes = {shard: one.shard_size(shard) for one in plan.plannings for shard in part.share(one.shards)}
    for rejection in _rejected_in_planning(plan):
        tally.add(rejection)
    pending, captions, any_built = (
        dict(sizes),
        tally.count + sum(one.captions for one in plan.plannings),
        False,
    )

    numbers = numbers_with_receipts(plan)
    # Listed after the receipts, so that a shard which another part finishes meanwhile is not taken for lost.
    folders = (*SHARD_FOLDERS, FOLDER, DAMAGE_FOLDER)
    files = {f"{folder}/{name}": size for folder in folders for name, size in store.sizes(folder).items()}
    known: dict[int, ShardInfo] = {}
    media: dict[int, bytes] = {}
    built = 0
    for number, receipt in zip(numbers, _read(store, numbers), strict=True):
        if receipt is None:
            continue
        if receipt.shard and _is_damaged(store, receipt.shard, files):
            known[number], media[number] = receipt.shard, receipt.media
            continue
        if pending.pop(number, None) and receipt.shard:
            built += receipt.shard.samples
        any_built = any_built or receipt.shard is not None
        for rejection in receipt.rejections:
            if plan.stands(rejection, receipt.planning):
                tally.add(rejection)
            else:
                captions -= 1  # it is counted again in the retry

    present = [number for number in pending if any(name in files for name in shard_files(number))]
    if present and (info := published_info(store)):
        known = {int(shard.stem): shard for shard in info.shards} | known
    # An index and a table without their tar are all that is left of a known shard, or the start of a new one.
    replaced = {n: Remains(None, media[n], True) for n in pending if media.get(n)}
    for n in present:
        if n in known or shard_files(n)[0] in files:
            replaced[n] = Remains(known.get(n), media.get(n, b""), False)
    for tar, *written_before_it in (shard_files(n) for n in present if n in replaced and n not in known):
        if files.keys().isdisjoint(written_before_it):
            raise DatasetError(
                f"{store.url(tar)} has no index and no table, so prep did not write it: move it away"
            )
    leftovers = [name for name in files if _drafted_shard(name) in sizes]
    leftovers += [name for n in sizes.keys() - pending.keys() if (name := damage_note(n)) in files]
    done = sum(sizes.values()) - sum(pending.values())
    return BuildState(pending, replaced, done, built, captions, any_built, tally, leftovers)


def damage_note(number: int) -> str:
    return f"{DAMAGE_FOLDER}/{shard_name(number)}"


def _rejected_in_planning(plan: Plan) -> Iterator[Rejection]:
    for planning in plan.plannings:
        yield from (one for one in plan.rejections(planning) if plan.stands(one, planning.number))


def _drafted_shard(name: str) -> int | None:
    """The number of the shard, when this is a draft of one of its files or of its receipt."""
    target = draft_of(name)
    if target and (digits := re.search(r"/(\d+)\.", target)):
        number = int(digits[1])
        return number if target in (*shard_files(number), receipt_file(number)) else None
    return None


def _is_damaged(store: Store, shard: ShardInfo, files: dict[str, int]) -> bool:
    """Reading every shard would take hours, so only those that `prep verify` has named are read."""
    if files.get(shard.tar_file) != shard.bytes or not files.keys() >= {shard.index_file, shard.table_file}:
        return True
    return damage_note(int(shard.stem)) in files and check_shard(store, shard) is not None


def _read(store: Store, numbers: Sequence[int]) -> Iterator[Receipt | None]:
    """None for one that is damaged."""
    for data in store.read_many([receipt_file(number) for number in numbers]):
        try:
            fields = json.loads(data)
            intact = fields.pop("sha256") == _digest(fields)
        except (ValueError, KeyError, TypeError, AttributeError):
            intact = False
        if not intact:
            yield None
            continue
        fields = upgrade.receipt(fields)
        shard = fields["shard"] and ShardInfo(**fields["shard"])
        rejections, media = (
            list(map(Rejection.restore, fields["rejections"])),
            base64.b64decode(fields["media"]),
        )
        yield Receipt(shard, fields["counts"], fields["versions"], rejections, fields["planning"], media)


def _digest(fields: dict[str, object]) -> str:
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()
