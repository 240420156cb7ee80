"""Progress on stderr: a bar on a terminal, and a line now and then in a log."""

import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

from prep.terminal import printable

_Item = TypeVar("_Item")
_LOG_EVERY = 30.0


@dataclass
class Stage:
    """The build only counts; another thread draws."""

    verb: str
    unit: str
    total: int | None
    before: int  # done by an earlier command
    done: int = 0
    rejected: int = 0
    started: float = field(default_factory=time.monotonic)

    def counting(self, items: Iterable[_Item]) -> Iterator[_Item]:
        for item in items:
            self.done += 1
            yield item

    def status(self) -> str:
        rate = self.done / max(time.monotonic() - self.started, 1e-3)
        count = f"{self.before + self.done:,}" + (f"/{self.total:,}" if self.total else "")
        parts = [f"{count} {self.unit}", f"{rate:,.1f} {self.unit}/s"]
        if self.total and rate:
            parts.append(f"{timedelta(seconds=round((self.total - self.before - self.done) / rate))} left")
        return ", ".join(
            [*parts, f"{self.rejected:,} rejected"] if self.rejected or self.unit == "clips" else parts
        )


class Progress:
    def __init__(self, shown: bool) -> None:
        self._shown = shown
        self.notes: list[str] = []

    def tell(self, message: str) -> None:
        """Keep what the user must hear at the end, even when no progress is shown."""
        self.notes.append(message)

    def note(self, message: str) -> None:
        if self._shown:
            print(printable(message), file=sys.stderr, flush=True)

    @contextmanager
    def stage(self, verb: str, unit: str, total: int | None = None, before: int = 0) -> Iterator[Stage]:
        stage, finished = Stage(verb, unit, total, before), threading.Event()
        show = self._draw if self._shown and sys.stderr.isatty() else self._log
        thread = threading.Thread(target=show, args=(stage, finished), daemon=True)
        thread.start()
        try:
            yield stage
        finally:
            finished.set()
            thread.join()

    def _log(self, stage: Stage, finished: threading.Event) -> None:
        while not finished.wait(_LOG_EVERY):
            self.note(f"{stage.verb} {stage.status()}")

    def _draw(self, stage: Stage, finished: threading.Event) -> None:
        if finished.wait(0.2):
            return  # too short to be seen, and not worth importing rich for
        from rich import progress
        from rich.console import Console

        columns = ("{task.description}", progress.BarColumn(bar_width=None), "{task.fields[status]}")
        with progress.Progress(
            *columns, console=Console(stderr=True), auto_refresh=False, transient=True
        ) as bar:
            task = bar.add_task(stage.verb, total=stage.total, status="")
            while not finished.is_set():
                bar.update(task, completed=stage.before + stage.done, status=stage.status(), refresh=True)
                finished.wait(0.25)
