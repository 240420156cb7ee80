"""Whether a piece of media moves, which its name does not tell."""

from contextlib import suppress
from itertools import islice
from typing import Literal

import av

from prep.video.media_file import MediaFile, pick_stream

Kind = Literal["still", "animation", "video"]


def kind_of(source: MediaFile) -> Kind:
    if source.is_still:
        return "still"
    if source.is_animation:
        return "animation"
    with source.open() as container, suppress(av.FFmpegError):  # decoding will say what the damage is
        pictures = (packet for packet in container.demux(pick_stream(container)) if packet.size)
        if len(list(islice(pictures, 2))) < 2:
            return "still"
    return "animation" if source.head.startswith(b"GIF8") else "video"
