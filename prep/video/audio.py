"""The sound that goes with a stretch of a video."""

from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from av.stream import Discard

from prep.errors import MediaError, Reason
from prep.video.media_file import MediaFile, pick_stream

_WARM_UP = 0.25  # seconds; a packet's sound depends on the few before it


def read_audio(path: str, start: float, end: float) -> tuple[np.ndarray, int | None]:
    """float32 `[channels, samples]` between two times from the video's frame 0, and the sample rate."""
    source, silence = MediaFile(path), np.empty((1, 0), np.float32)
    if source.is_animation:
        return silence, None
    with source.open() as container:
        stream: Any = container.streams.best("audio")
        if stream is None:
            return silence, None
        if stream.codec_context is None:
            raise MediaError(Reason.UNSUPPORTED, f"{path}: there is no decoder for the audio's codec")
        video = pick_stream(container)
        origin = float((video.start_time or 0) * (video.time_base or 0))
        stream.discard = Discard.default
        try:
            if start > _WARM_UP:
                container.seek(int((origin + start - _WARM_UP) / (video.time_base or 1)), stream=video)
            video.discard = Discard.all
            parts = list(_between(container.demux(stream), origin + start, origin + end))
            samples = np.concatenate(parts or [np.empty((stream.channels or 1, 0), np.float32)], axis=1)
        except (av.FFmpegError, ValueError) as error:  # the second is a change of format in mid-stream
            cause = getattr(error, "strerror", "its format changes")
            message = f"{path}: the audio from {start:.3f} s to {end:.3f} s is damaged: {cause}"
            raise MediaError(Reason.DAMAGED, message) from None
        return samples, stream.rate


def _between(packets: Iterator[Any], start: float, end: float) -> Iterator[np.ndarray]:
    to_float, at = av.AudioResampler("fltp"), None
    for packet in packets:
        time = None if packet.pts is None else float((packet.pts + (packet.duration or 0)) * packet.time_base)
        if time is not None and time < start - _WARM_UP:
            continue
        try:
            decoded = packet.decode()
        except av.FFmpegError:
            if time is not None and time <= start:
                continue
            raise
        for frame in (converted for raw in decoded for converted in to_float.resample(raw)):
            # Later frames are placed by counting samples, since their own times are rounded.
            at = round((frame.time or 0) * frame.rate) if at is None else at
            first, stop = round(start * frame.rate) - at, round(end * frame.rate) - at
            if first < frame.samples:
                yield frame.to_ndarray()[:, max(first, 0) : max(stop, 0)]
            if stop <= frame.samples:
                return
            at += frame.samples
