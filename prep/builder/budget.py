"""Counting rejections, and deciding when there are too many to go on."""

from collections import Counter

from prep.errors import Reason
from prep.manifest.rows import Rejection

_HOPELESS_DOWNLOADS = 1000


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


class Budget:
    """`max_rejected` is a count, or below 1 a share of `rows`."""

    def __init__(
        self, max_rejected: float | None, rows: int, rejections: RejectionTally, built: bool
    ) -> None:
        self._max_rejected, self._rows, self._rejections = max_rejected, rows, rejections
        self._downloads_before = rejections.reasons[Reason.DOWNLOAD_FAILED]
        self.built = built

    def passed(self) -> str | None:
        """Why the build must stop, if it must."""
        limit, rejections = self._max_rejected, self._rejections
        if limit is not None and rejections.count > (limit * self._rows if limit < 1 else limit):
            return f"--max-rejected {limit:g} is passed: {rejections.describe()} A larger one carries on."
        failed = rejections.reasons[Reason.DOWNLOAD_FAILED] - self._downloads_before
        if not self.built and failed >= _HOPELESS_DOWNLOADS:
            return f"no download has worked: {rejections.describe()} The same command carries on."
        return None
