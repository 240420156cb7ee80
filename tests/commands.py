"""The `prep` command, run as a user runs it."""

import subprocess
import sys


def command(*arguments):
    return [sys.executable, "-m", "prep", *map(str, arguments)]


def prep(*arguments, status=0, **options):
    """What it printed on both streams, once it has ended with `status` and without a traceback."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command(*arguments), text=True, timeout=240, **streams, **options)
    assert done.returncode == status, done.stdout
    assert "Traceback" not in done.stdout, done.stdout
    return done.stdout
