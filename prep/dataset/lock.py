"""The lock that every writer of a dataset takes, on any storage and from any machine.

A process announces a claim as a file, then looks for live claims that clash with it. Its owner is known to be
alive or dead at once on the same machine, by a lock that the system drops with the process. From another
machine, or without `fcntl`, the file's heartbeat is watched. On the hub every beat would be a commit, so its
claims stay on this machine, and do not keep other machines out.
"""

import getpass
import hashlib
import os
import random
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from prep.dataset.info import INFO_FILE, MARKS
from prep.errors import PrepError, UsageError
from prep.media.locations import is_hub
from prep.media.store import Store, draft_of
from prep.progress import Progress
from prep.values import Part

FOLDER = "plan/claims"
_NOT_CONTENT = (".DS_Store", "lost+found", "plan", FOLDER)
_OF_A_REPOSITORY = (".gitattributes", "README.md")  # the hub starts a new one with these
_MARK_TEXT = b"The files here let `prep build` resume, append and repair.\n"
_CLAIM = re.compile(r"(alone|\d+-of-[\w-]+)\.([0-9a-f]{16})")
_BEAT = 5.0
_SILENCE = 45.0  # without a beat for this long, the owner is dead


def _scratch(token: str) -> Path:
    return Path(tempfile.gettempdir(), f"prep-{token}")


def _alive_here(token: str) -> bool | None:
    """None when the owner is not on this machine, or the system has no such locks."""
    try:
        with (_scratch(token) / "alive").open() as lock:
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (FileNotFoundError, PermissionError, ImportError):
        return None
    return False


@contextmanager
def locked(store: Store, job: str, progress: Progress, part: Part | None = None) -> Iterator["DatasetLock"]:
    """Keep all other writers out, but for the other parts of the same job. `job` is the command's verb.

    A job that makes a dataset gets only a folder that is empty, or that bears the same job's mark.
    """
    if part and part.of > 1 and is_hub(store.root):
        raise UsageError(
            f"--part cannot write to {store.root}, as the hub has no locks:"
            " write to a disk or a bucket, and upload that"
        )
    require_own_folder(store, job)
    with closing(DatasetLock(store, progress)) as lock, lock.writing(job, part or Part()), store.batched():
        if not require_own_folder(store, job):  # again, as another command may have just finished
            store.write(MARKS[job], _MARK_TEXT * (job == "build"))
        yield lock


def require_own_folder(store: Store, job: str) -> bool:
    """False when the folder is empty and has still to be marked."""
    if job not in MARKS:
        return True
    try:
        found = [*store.sizes(), *(f"plan/{name}" for name in store.sizes("plan"))]
    except NotADirectoryError as error:
        raise UsageError(f"{error.filename} is in the way of the output folder: it is not a folder") from None
    if MARKS[job] in found and (job == "build" or INFO_FILE not in found):
        return True
    harmless = (MARKS[job], *_NOT_CONTENT, *_OF_A_REPOSITORY * is_hub(store.root))
    if others := sorted(name for name in found if (draft_of(name) or name) not in harmless):
        name = INFO_FILE if INFO_FILE in others else others[0]
        raise UsageError(f"{store.root} is not empty, it holds {name!r}: choose a new folder")
    return False


class DatasetLock:
    def __init__(self, store: Store, progress: Progress) -> None:
        self.store, self.progress = store, progress
        self._claims = store
        if is_hub(store.root):
            user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
            self._claims = Store(_scratch(f"{user}-{hashlib.sha256(store.root.encode()).hexdigest()[:16]}"))
        self._token = os.urandom(8).hex()
        self.scratch = _scratch(self._token)  # whoever finds us dead removes it
        self.scratch.mkdir(mode=0o700)
        self._lock = (self.scratch / "alive").open("w")
        with suppress(ImportError):
            import fcntl

            fcntl.flock(self._lock, fcntl.LOCK_EX)
        self._held: set[str] = set()
        self._changing = threading.Lock()
        self._lost = False
        self._closed = threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    @contextmanager
    def writing(self, job: str, part: Part) -> Iterator[None]:
        division = f"{part.of}-{job}"
        kind = f"{part.number}-of-{division}"

        def clashes(other: str) -> bool:
            return other == kind or other.partition("-of-")[2] not in ("", division)

        for _ in range(5):  # two that start together both step back
            with self._announced(kind) as self.claim:
                if not (other := self._any_alive(clashes)):
                    yield
                    return
            time.sleep(random.SystemRandom().uniform(0, 0.1))
        rival = str(other).partition("-of-")[2].partition("-")[2] or "command"
        raise UsageError(f"another {rival} is running in {self.store.root}: wait for it, or stop it")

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
            raise PrepError(f"another command took {self.store.root} over while this one was not responding")

    def close(self) -> None:
        self._closed.set()
        self._lock.close()  # Windows removes no file that is open
        shutil.rmtree(self.scratch, ignore_errors=True)
        if not self._claims.remote and not self._claims.exists(MARKS["build"]):
            for folder in (FOLDER, "plan", *[""] * (self._claims is not self.store)):
                self._claims.remove_if_empty(folder)

    @contextmanager
    def _announced(self, kind: str) -> Iterator[str]:
        name = f"{FOLDER}/{kind}.{self._token}"
        try:
            try:
                self._claims.write(name, b"")
            except FileNotFoundError:  # a writer that was leaving removed the empty folder just then
                self._claims.write(name, b"")
            with self._changing:
                self._held.add(name)
            yield name
        finally:
            with self._changing, suppress(OSError):
                self._held.discard(name)
                self._claims.remove(name)

    def _any_alive(self, clashes: Callable[[str], bool]) -> str | None:
        """The kind of a live claim that clashes. Those of dead owners are cleared away."""
        for name in self._claims.sizes(FOLDER):
            if not (claim := _CLAIM.fullmatch(draft_of(name) or name)):
                continue
            kind, token = claim.groups()
            if token == self._token or not clashes(kind):
                continue
            alive = _alive_here(token)
            if draft_of(name) and alive is not False:
                continue  # not a claim yet: its owner will see ours
            if alive or (alive is None and self._beats(f"{FOLDER}/{name}")):
                return kind
            self._claims.remove_matching(FOLDER, rf"[\w-]+\.{token}")
            shutil.rmtree(_scratch(token), ignore_errors=True)
        return None

    def _beats(self, name: str) -> bool:
        """Watching for a change needs no agreement between clocks."""
        with suppress(FileNotFoundError):
            first, deadline = self._claims.read(name), time.monotonic() + _SILENCE
            self.progress.note(
                f"Waiting up to {_SILENCE:g} s to see whether a command on another machine still runs"
            )
            while time.monotonic() < deadline:
                time.sleep(_BEAT / 5)
                if self._claims.read(name) != first:
                    return True
        return False

    def _beat(self) -> None:
        while not self._closed.wait(_BEAT):
            with self._changing, suppress(OSError):  # the command reports failing storage itself
                for name in self._held:
                    if self._claims.exists(name):
                        self._claims.write(name, str(time.time_ns()).encode())
                    else:
                        self._lost = True
