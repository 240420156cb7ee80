"""A receipt is written after a shard's files, and is what marks the shard as done on any storage."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from prep.build.plan import Plan
from prep.build.work import Failure
from prep.dataset.info import ShardInfo
from prep.dataset.store import Store
from prep.errors import DatasetError

FOLDER = "receipts"


class Receipt(NamedTuple):
    shard: ShardInfo | None  # None when every sample was rejected
    counts: dict[str, int]
    versions: dict[str, str]
    failures: list[Failure]


def receipt_file(number: int) -> str:
    return f"{FOLDER}/{number:06d}.json"


def write_receipt(store: Store, number: int, receipt: Receipt) -> None:
    fields = receipt._asdict() | {"shard": receipt.shard and receipt.shard.model_dump()}
    store.write(receipt_file(number), json.dumps(fields | {"sha256": _digest(fields)}).encode())


def numbers_with_receipts(plan: Plan) -> list[int]:
    names = {f"{FOLDER}/{name}" for name in plan.store.sizes(FOLDER)}
    return [number for number in range(plan.shard_count) if receipt_file(number) in names]


def read_receipts(store: Store, numbers: Sequence[int]) -> Iterator[Receipt | None]:
    """None for one that is damaged."""
    for data in store.read_many([receipt_file(number) for number in numbers]):
        try:
            fields = json.loads(data)
            intact = fields.pop("sha256") == _digest(fields)
        except (ValueError, KeyError, TypeError, AttributeError):
            intact = False
        if intact:
            shard = fields["shard"] and ShardInfo(**fields["shard"])
            failures = [Failure.restore(failure) for failure in fields["failures"]]
            yield Receipt(shard, fields["counts"], fields["versions"], failures)
        else:
            yield None


def all_receipts(plan: Plan) -> Iterator[Receipt]:
    numbers = numbers_with_receipts(plan)
    for number, receipt in zip(numbers, read_receipts(plan.store, numbers), strict=True):
        if receipt is None:
            raise DatasetError(f"{plan.store.url(receipt_file(number))} is damaged: run the build again")
        yield receipt


def standing_failures(plan: Plan) -> Iterator[Failure]:
    """All that is rejected so far, and has not been retried."""
    for run in plan.runs:
        yield from filter(plan.stands, plan.failures(run))
    for receipt in all_receipts(plan):
        yield from filter(plan.stands, receipt.failures)


def _digest(fields: dict[str, object]) -> str:
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()
