"""The `prep` command, run as a user runs it."""

import io
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

import pytest

from prep.cli.main import main


def command(*arguments):
    return [sys.executable, "-m", "prep", *map(str, arguments)]


def prep(*arguments, status=0, **options):
    """What it printed on both streams, once it has ended with `status` and without a traceback."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command(*arguments), text=True, timeout=240, **streams, **options)
    assert done.returncode == status, done.stdout
    assert "Traceback" not in done.stdout, done.stdout
    return done.stdout


def prep_here(*arguments, status=0):
    """The same in this process, which saves starting Python and importing the libraries."""
    with (
        patch.object(sys, "argv", ["prep", *map(str, arguments)]),
        patch.object(signal, "signal"),
        patch("gc.freeze"),
        redirect_stdout(printed := io.StringIO()),
        redirect_stderr(printed),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    assert ending.value.code == status, printed.getvalue()
    return printed.getvalue()
