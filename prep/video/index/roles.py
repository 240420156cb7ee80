"""What a packet's first bytes say about its picture."""

from typing import NamedTuple

from prep.video.index.sei import Orientation


class Role(NamedTuple):
    entry: bool = False  # decoding can start here
    shown: bool = True
    bidirectional: bool = False  # a B-frame: timestamps in decoding order would be false
    understood: bool = True
    disposable: bool = False  # no picture refers to it
    releases: tuple[int, ...] = ()  # the packets this far back are of no use to it, or to any after it
    orientation: Orientation | None = None  # how it changes the way that pictures are turned


ENTRY = Role(entry=True)
REFERENCE = Role()
REFERENCE_B = Role(bidirectional=True)
DISPOSABLE = Role(disposable=True)
DISPOSABLE_B = Role(disposable=True, bidirectional=True)
HIDDEN = Role(shown=False)
UNKNOWN = Role(understood=False)
