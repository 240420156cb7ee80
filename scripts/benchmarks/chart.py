"""One bar per race: our rate over the fastest peer's."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import Race

_LONGEST = 10  # beside a longer bar, the others could not be told apart


def save_chart(races: list[Race], path: Path) -> None:
    races = [race for race in races if race.ratio < _LONGEST]
    figure = Figure(figsize=(9, 1 + 0.32 * len(races)), dpi=110, layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([race.title for race in races], [race.ratio for race in races], color="#3b76af")
    axes.bar_label(bars, fmt="%.2fx", label_type="center", color="white")
    axes.axvline(1, color="#444", linewidth=0.8, zorder=0)
    axes.invert_yaxis()
    axes.margins(y=0.02)
    axes.set_xlabel("prep's rate over the fastest peer's (medians)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
