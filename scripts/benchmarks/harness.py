"""Runs contenders in turn, several times, and keeps medians, spread and peak memory."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from prep.values import VIDEO_SUFFIXES


class Timing(NamedTuple):
    """What a contender returns when it times itself."""

    seconds: float
    peak_mb: float | None = None


@dataclass(frozen=True)
class Race:
    title: str
    items: float
    unit: str
    target: float | None
    runs: dict[str, list[Timing]]  # ours first
    aside: dict[str, str] = field(default_factory=dict)  # why a contender does not count as a peer

    def rate(self, name: str) -> float:
        return self.items / statistics.median(run.seconds for run in self.runs[name])

    def spread(self, name: str) -> float:
        """The range of the timings, as a share of their median."""
        seconds = [run.seconds for run in self.runs[name]]
        return (max(seconds) - min(seconds)) / statistics.median(seconds)

    @property
    def ratio(self) -> float:
        """Our rate over the fastest peer's, or NaN when none ran."""
        ours, *peers = self.runs
        rates = [self.rate(peer) for peer in peers if peer not in self.aside]
        return self.rate(ours) / max(rates, default=math.nan)

    def table(self) -> str:
        target = f" (target {self.target:g}x)" if self.target else ""
        lines = [f"\n**{self.title}: {self.ratio:.2f}x**{target}\n"]
        lines += [f"| | {self.unit}/s | first row to this | spread | peak MB |", "|---|--:|--:|--:|--:|"]
        ours = self.rate(next(iter(self.runs)))
        for name, runs in self.runs.items():
            peak = max((run.peak_mb or 0 for run in runs), default=0)
            memory = f"{peak:.0f}" if peak else ""
            label = f"{name} ({self.aside[name]})" if name in self.aside else name
            rate, spread = self.rate(name), f"{self.spread(name):.0%}" if len(runs) > 1 else "one run"
            lines.append(f"| {label} | {rate:,.2f} | {ours / rate:.2f}x | {spread} | {memory} |")
        return "\n".join(lines)


@dataclass
class Bench:
    clips: Path  # a folder of videos; for the real corpus, its parent holds clips.csv and annotations/
    scratch: Path  # removed afterwards
    rounds: int
    seconds: float  # how long one run of a build should last
    races: list[Race] = field(default_factory=list)

    @property
    def videos(self) -> list[Path]:
        return sorted(file for file in self.clips.iterdir() if file.suffix.lower() in VIDEO_SUFFIXES)

    def race(
        self,
        title: str,
        contenders: dict[str, Callable[[], object]],
        *,
        items: float,
        unit: str,
        target: float | None = None,
        rounds: int | None = None,
        aside: dict[str, str] | None = None,
        explain: Callable[[], str] | None = None,
    ) -> Race:
        """Time each contender doing the same `items` of work. Ours comes first. Warm up before calling."""
        runs = self.measure(contenders, rounds)
        return self.report(Race(title, items, unit, target, runs, aside or {}), explain)

    def measure(
        self, contenders: dict[str, Callable[[], object]], rounds: int | None = None
    ) -> dict[str, list[Timing]]:
        runs: dict[str, list[Timing]] = {name: [] for name in contenders}
        for _ in range(rounds or self.rounds):
            for name, contender in contenders.items():
                started = time.perf_counter()
                result = contender()
                runs[name].append(
                    result if isinstance(result, Timing) else Timing(time.perf_counter() - started)
                )
                del result
        return runs

    def report(self, race: Race, explain: Callable[[], str] | None = None) -> Race:
        """`explain` is printed when the race misses its target. `profiles.profile` makes such a text."""
        self.races.append(race)
        print(race.table(), flush=True)
        if explain and race.target and race.ratio < race.target:
            print(f"\n{explain()}", flush=True)
        return race

    def note(self, title: str, figure: str) -> None:
        """Report a figure that has no peer."""
        print(f"\n**{title}:** {figure}", flush=True)
