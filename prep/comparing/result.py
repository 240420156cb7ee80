"""What a comparison found, in words."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Comparison:
    selections: list[dict[str, Any]]  # as `prep compare --json` prints them
    tested: int  # samples
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        return "\n".join([*self.lines(), *self.notes])

    def lines(self) -> Iterator[str]:
        yield f"Recall@1 in %, both ways, on {self.tested:,} test samples. In brackets are 95% intervals."
        best = max(one["recall@1"] for one in self.selections) or 1
        for number, one in enumerate(self.selections):
            yield ""
            yield f"{one['name']}: {one['samples']:,} samples"
            yield f"  {_shown(one):<17} {'#' * round(40 * one['recall@1'] / best)}".rstrip()
            if number:
                yield f"  {_verdict(one['to_first'], 'the first')}"
                random = f"a random part of that size, at {_shown(one['random'])}"
                yield f"  {_verdict(one['to_random'], random)}"


def _shown(figures: dict[str, Any]) -> str:
    return "{:.1f} ({:.1f}-{:.1f})".format(
        *(100 * one for one in (figures["recall@1"], *figures["interval"]))
    )


def _verdict(found: dict[str, Any], other: str) -> str:
    relation = "within noise of" if found["verdict"] == "within noise" else f"{found['verdict']} than"
    return (
        "{:+.1f} ({:+.1f} to {:+.1f}): ".format(*(100 * one for one in (found["gain"], *found["interval"])))
        + f"{relation} {other}"
    )
