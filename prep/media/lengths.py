"""How long a few local videos say that they are. A child reads them, since FFmpeg may crash or hang."""

import os
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress

_PATIENCE = 20  # seconds
_AT_ONCE, _IN_ALL = 8, 64  # videos; a source may have thousands of tables
# Other formats may name further files, or guess their length from the bit rate.
_OPTIONS = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "file"}


class Lengths:
    def __init__(self) -> None:
        self._known: dict[str | None, float | None] = {}

    def of(self, paths: Iterable[str | None]) -> list[float | None]:
        """Seconds, for those of the first files that can be read."""
        if len(self._known) >= _IN_ALL:
            return [None for _ in paths]
        paths = list(paths)
        files = [one for one in dict.fromkeys(paths) if one and os.path.isfile(one)][:_AT_ONCE]
        if files := [file for file in files if file not in self._known]:
            self._known |= dict.fromkeys(files)
            with suppress(OSError, subprocess.TimeoutExpired):
                command = [sys.executable, "-P", __file__, *files]
                lines = subprocess.run(command, capture_output=True, timeout=_PATIENCE, check=False).stdout
                self._known.update(zip(files, map(float, lines.split()), strict=False))
        return [self._known.get(path) or None for path in paths]


if __name__ == "__main__":
    import av

    for file in sys.argv[1:]:
        seconds = 0.0
        with suppress(av.FFmpegError), av.open(file, options=_OPTIONS, metadata_errors="replace") as video:
            seconds = (video.duration or 0) / av.time_base
        print(seconds, flush=True)
