"""`python -m benchmarks.cpu_time COMMAND...` prints the CPU seconds of a command and all that it starts."""

import ctypes
import os
import resource
import subprocess
import sys
from contextlib import suppress

_ADOPT_ORPHANS = 36  # Linux's PR_SET_CHILD_SUBREAPER

if __name__ == "__main__":
    # A process's time is counted when it is waited for, and a build kills its workers without waiting.
    ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, 1, 0, 0, 0)
    subprocess.run(sys.argv[1:], check=True)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(usage.ru_utime + usage.ru_stime)
