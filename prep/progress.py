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
    """The work only counts; another thread draws. Without a `unit`, there is nothing to count."""

    verb: str
    unit: str
    total: int | None
    before: int  # done by an earlier command
    done: int = 0
    rejected: int = 0
    started: float = field(default_factory=time.monotonic)
    detail: str = ""  # how far the work is within a batch
    around: tuple[str, ...] = ()  # the larger steps that `detail` is part of
    lasting: bool = False  # whether finer steps leave `detail` as it is
    _advances: tuple[float, float] = (0, 0)  # the last two, in seconds from the start

    def advance(self, count: int) -> None:
        self._advances = self._advances[1], time.monotonic() - self.started
        self.done, self.detail, self.lasting = self.done + count, "", False

    def counting(self, items: Iterable[_Item]) -> Iterator[_Item]:
        for item in items:
            self.done += 1
            yield item

    def status(self) -> str:
        seconds, done = max(time.monotonic() - self.started, 1e-3), self.done
        count = f"{self.before + done:,}" + (f"/{self.total:,}" if self.total else "")
        parts = [f"{count} {self.unit}" if self.unit else ""]
        if not done:
            parts.append(f"{timedelta(seconds=round(seconds))} so far")
        else:
            # The batch under way counts only once it is overdue, or the estimate would rise while it runs.
            earlier, last = self._advances
            rate = done / max(seconds - (last - earlier), last, 1e-3)
            parts.append(f"{rate:,.1f} {self.unit}/s" if rate >= 0.5 else f"{1 / rate:,.1f} s each")
            if self.total:
                parts.append(f"{timedelta(seconds=round((self.total - self.before - done) / rate))} left")
        if self.rejected or self.unit == "clips":
            parts.append(f"{self.rejected:,} rejected")
        return ", ".join(filter(None, [*parts, *self.around, self.detail]))


class Progress:
    def __init__(self, shown: bool) -> None:
        self._shown = shown
        self.notes: list[str] = []
        self._stage: Stage | None = None

    def step(self, detail: str, *, lasting: bool = False) -> None:
        """Say how far a slow batch is. A `lasting` detail stays until the next one, or the batch's end."""
        if self._stage and (lasting or not self._stage.lasting):
            self._stage.detail, self._stage.lasting = detail, lasting

    @contextmanager
    def within(self, detail: str) -> Iterator[None]:
        """Say what the steps meanwhile are part of."""
        stage = self._stage or Stage("", "", None, 0)
        stage.around, stage.detail = (*stage.around, detail), ""
        try:
            yield
        finally:
            stage.around = stage.around[:-1]

    def tell(self, message: str) -> None:
        """Keep what the user must hear at the end, even when no progress is shown."""
        self.notes.append(message)

    def note(self, message: str) -> None:
        if self._shown:
            print(printable(message), file=sys.stderr, flush=True)

    @contextmanager
    def stage(self, verb: str, unit: str = "", total: int | None = None, before: int = 0) -> Iterator[Stage]:
        stage, finished = Stage(verb, unit, total, before), threading.Event()
        show = self._draw if self._shown and sys.stderr.isatty() else self._log
        thread = threading.Thread(target=show, args=(stage, finished), daemon=True)
        thread.start()
        outer, self._stage = self._stage, stage
        try:
            yield stage
        finally:
            self._stage = outer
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
