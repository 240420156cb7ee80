"""Who is building into a folder, on any storage and from any machine.

A process announces a claim as a file, then looks for live claims that clash with it. Its owner is known to be
alive or dead at once on the same machine, by a lock that the system drops with the process. From another
machine, the file's heartbeat is watched.
"""

import fcntl
import os
import random
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prep.build.execution import Part
from prep.dataset.store import PARTIAL, Store
from prep.errors import PrepError, UsageError

FOLDER = "plan/claims"
_BEAT = 5.0
_SILENCE = 45.0  # without a beat for this long, the owner is dead


def _scratch(token: str) -> Path:
    return Path(tempfile.gettempdir(), f"prep-{token}")


def _alive_here(token: str) -> bool | None:
    """None when the owner is not on this machine."""
    try:
        with (_scratch(token) / "alive").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (FileNotFoundError, PermissionError):
        return None
    return False


class Claims:
    def __init__(self, store: Store, notify: Callable[[str], None]) -> None:
        self._store = store
        self._notify = notify
        self._token = os.urandom(8).hex()
        self.scratch = _scratch(self._token)  # whoever finds us dead removes it
        self.scratch.mkdir(mode=0o700)
        self._lock = (self.scratch / "alive").open("w")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self._held: set[str] = set()
        self._changing = threading.Lock()
        self._lost = False
        self._closed = threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    @contextmanager
    def building(self, part: Part) -> Iterator[None]:
        """Refuses another build, unless it is another part of the same division."""
        kind = f"{part.number}-of-{part.of}"

        def clashes(other: str) -> bool:
            return other == kind or ("-of-" in other and not other.endswith(f"-of-{part.of}"))

        for _ in range(3):  # two that start together both step back
            with self._announced(kind):
                if not self._any_alive(clashes):
                    yield
                    return
            time.sleep(random.SystemRandom().uniform(0, 0.2))
        raise UsageError(f"another build is running in {self._store.root}: wait for it, or stop it")

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Waits until no other part is planning or publishing."""
        while True:
            if not self._any_alive("alone".__eq__):
                with self._announced("alone"):
                    if not self._any_alive("alone".__eq__):
                        yield
                        return
            time.sleep(random.SystemRandom().uniform(0, 0.5))

    def check(self) -> None:
        if self._lost:
            raise PrepError(f"another build took {self._store.root} over while this one was not responding")

    def close(self) -> None:
        self._closed.set()
        shutil.rmtree(self.scratch, ignore_errors=True)
        self._lock.close()

    @contextmanager
    def _announced(self, kind: str) -> Iterator[None]:
        name = f"{FOLDER}/{kind}.{self._token}"
        try:
            self._store.write(name, b"")
            with self._changing:
                self._held.add(name)
            yield
        finally:
            with self._changing, suppress(OSError):
                self._held.discard(name)
                self._store.remove(name)

    def _any_alive(self, clashes: Callable[[str], bool]) -> bool:
        for name in self._store.sizes(FOLDER):
            kind, token, *_ = f"{name}.".split(".")
            if token == self._token or not clashes(kind):
                continue
            alive = _alive_here(token)
            if name.endswith(PARTIAL) and alive is not False:
                continue  # not a claim yet: its owner will see ours
            if alive or (alive is None and self._beats(f"{FOLDER}/{name}")):
                return True
            for other in self._store.sizes(FOLDER):
                if f".{token}" in other:
                    self._store.remove(f"{FOLDER}/{other}")
            shutil.rmtree(_scratch(token), ignore_errors=True)
        return False

    def _beats(self, name: str) -> bool:
        """Watching for a change needs no agreement between clocks."""
        with suppress(FileNotFoundError):
            first, deadline = self._store.read(name), time.monotonic() + _SILENCE
            self._notify(f"Waiting up to {_SILENCE:g} s to see whether a build on another machine still runs")
            while time.monotonic() < deadline:
                time.sleep(_BEAT / 5)
                if self._store.read(name) != first:
                    return True
        return False

    def _beat(self) -> None:
        while not self._closed.wait(_BEAT):
            with self._changing, suppress(OSError):  # the build reports failing storage itself
                for name in self._held:
                    if self._store.exists(name):
                        self._store.write(name, str(time.time_ns()).encode())
                    else:
                        self._lost = True
