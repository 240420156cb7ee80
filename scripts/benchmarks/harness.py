"""Runs contenders in turn, several times, and keeps medians, spread and peak memory."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Run(NamedTuple):
    """What a contender returns when it times itself."""

    seconds: float
    peak_mb: float | None = None


@dataclass(frozen=True)
class Race:
    title: str
    items: float
    unit: str
    target: float | None
    runs: dict[str, list[Run]]  # ours first

    def rate(self, name: str) -> float:
        return self.items / statistics.median(run.seconds for run in self.runs[name])

    def spread(self, name: str) -> float:
        """The range of the timings, as a share of their median."""
        seconds = [run.seconds for run in self.runs[name]]
        return (max(seconds) - min(seconds)) / statistics.median(seconds)

    @property
    def ratio(self) -> float:
        """Our rate over the fastest peer's."""
        ours, *peers = self.runs
        return self.rate(ours) / max(map(self.rate, peers))

    def table(self) -> str:
        target = f" (target {self.target:g}x)" if self.target else ""
        lines = [f"\n**{self.title}: {self.ratio:.2f}x**{target}\n"]
        lines += [f"| | {self.unit}/s | spread | peak MB |", "|---|--:|--:|--:|"]
        for name, runs in self.runs.items():
            peak = max((run.peak_mb or 0 for run in runs), default=0)
            memory = f"{peak:.0f}" if peak else ""
            lines.append(f"| {name} | {self.rate(name):,.2f} | {self.spread(name):.0%} | {memory} |")
        return "\n".join(lines)


@dataclass
class Bench:
    clips: Path  # a folder of videos; for the real corpus, its parent holds clips.csv and annotations/
    scratch: Path  # removed afterwards
    rounds: int
    seconds: float  # how long one run of a build should last
    races: list[Race] = field(default_factory=list)

    def race(
        self,
        title: str,
        contenders: dict[str, Callable[[], object]],
        *,
        items: float,
        unit: str,
        target: float | None = None,
        rounds: int | None = None,
    ) -> Race:
        """Time each contender doing the same `items` of work. Ours comes first. Warm up before calling."""
        runs: dict[str, list[Run]] = {name: [] for name in contenders}
        for _ in range(rounds or self.rounds):
            for name, contender in contenders.items():
                started = time.perf_counter()
                result = contender()
                runs[name].append(result if isinstance(result, Run) else Run(time.perf_counter() - started))
                del result
        self.races.append(race := Race(title, items, unit, target, runs))
        print(race.table(), flush=True)
        return race

    def note(self, title: str, figure: str) -> None:
        """Report a figure that has no peer."""
        print(f"\n**{title}:** {figure}", flush=True)
