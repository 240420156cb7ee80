"""Where the CPU time of some work goes, for a result that falls short of its target."""

import signal
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import FrameType

import prep

_PACKAGE = f"{Path(prep.__file__).parent}/"


def profile(work: Callable[[], object], seconds: float = 2, lines: int = 8) -> str:
    """A table of prep's costliest functions, each with the time of the libraries that it calls.

    The work is repeated in this thread for `seconds` of CPU time. It is sampled, because tracing would
    inflate the many small Python calls beside the few long ones into a codec.
    """
    spent: Counter[str] = Counter()
    started = last = time.process_time()

    def sample(_: int, frame: FrameType | None) -> None:
        nonlocal last
        while frame and not frame.f_code.co_filename.startswith(_PACKAGE):
            frame = frame.f_back
        name = "outside prep"
        if frame:
            function = frame.f_code.co_qualname.partition(".<locals>")[0]
            name = f"`{function}` in {frame.f_code.co_filename.removeprefix(_PACKAGE)}"
        # Signals wait for a library's call to return and then arrive as one, so each is weighed by its time.
        now = time.process_time()
        spent[name] += now - last
        last = now

    previous = signal.signal(signal.SIGPROF, sample)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    try:
        while time.process_time() - started < seconds:
            work()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
    rows = [f"| {name} | {time / spent.total():.1%} |" for name, time in spent.most_common(lines)]
    return "\n".join(["| Where the time goes | share |", "|---|--:|", *rows])
