"""How long a few local videos say that they are. A child reads them, since FFmpeg may crash or hang."""

import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

_PATIENCE = 20  # seconds
# Other formats may name further files, or guess their length from the bit rate.
_OPTIONS = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "file"}


def stated_lengths(files: Sequence[str]) -> dict[str, float]:
    """Seconds, for those of the files that can be read."""
    try:
        child = subprocess.run(
            [sys.executable, "-P", __file__, *files], capture_output=True, timeout=_PATIENCE, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return {}
    lengths = zip(files, map(float, child.stdout.split()), strict=False)
    return {file: seconds for file, seconds in lengths if seconds > 0}


if __name__ == "__main__":
    import av

    for file in sys.argv[1:]:
        seconds = 0.0
        with suppress(av.FFmpegError), av.open(file, options=_OPTIONS, metadata_errors="replace") as video:
            seconds = (video.duration or 0) / av.time_base
        print(seconds, flush=True)
