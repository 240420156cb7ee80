"""The sound that goes with a stretch of a video."""

from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from av.stream import Discard

from prep.errors import MediaError, Reason
from prep.values import Sound
from prep.video.media_file import MediaFile, pick_stream

_WARM_UP = 0.25  # seconds; a packet's sound depends on the few before it
_SEEK_BEFORE = 1.0  # a muxer may store sound this long before the pictures that it goes with
_GAP = 0.05
_RESTART = 0.5  # seconds; a clock that goes back by more has begun again


def read_audio(path: str, start: float, end: float) -> tuple[np.ndarray, int | None]:
    """float32 `[channels, samples]` between two times from the video's frame 0, and the sample rate."""
    try:
        parts, channels, rate = _read(MediaFile(path), start, end, None, mix=False)
    except MediaError as error:
        raise MediaError(error.reason, f"{path}: {error.message}") from None
    return np.concatenate([np.empty((channels, 0), np.float32), *(part for _, part in parts)], axis=1), rate


def read_sound(
    source: MediaFile, start: float, end: float, origin: float | None, restarts: bool
) -> Sound | None:
    """The whole span in at most two channels, silent where the track has nothing. None without a track.

    `origin` is the time of frame 0 on the container's clock, where that is known. If that clock `restarts`,
    no seek can find the span, so the packets are read from the first.
    """
    parts, channels, rate = _read(source, start, end, origin, mix=True, restarts=restarts)
    if not rate:
        return None
    samples = np.zeros((channels, max(round((end - start) * rate), 1)), np.float32)
    for at, part in parts:
        place = samples[:, at : at + part.shape[1]]
        place[:] = part[:, : place.shape[1]]
    return Sound(np.nan_to_num(samples, posinf=1, neginf=-1), rate)


def _read(
    source: MediaFile, start: float, end: float, origin: float | None, *, mix: bool, restarts: bool = False
) -> tuple[list[tuple[int, np.ndarray]], int, int | None]:
    """Pieces of sound with their offsets from `start`, the number of channels, and the rate."""
    if source.is_animation:
        return [], 1, None
    with source.open() as container:
        stream: Any = container.streams.best("audio")
        if stream is None:
            return [], 1, None
        if stream.codec_context is None:
            raise MediaError(Reason.UNSUPPORTED, "there is no decoder for the audio's codec")
        video = pick_stream(container)
        origin = float((video.start_time or 0) * (video.time_base or 0)) if origin is None else origin
        stream.discard = Discard.default
        try:
            if start > _SEEK_BEFORE and not restarts:
                container.seek(int((origin + start - _SEEK_BEFORE) / (video.time_base or 1)), stream=video)
            video.discard = Discard.all
            packets = _on_one_clock(container.demux(stream)) if restarts else container.demux(stream)
            parts = list(_between(packets, origin + start, origin + end, mix))
            if len({len(part) for _, part in parts}) > 1:
                raise ValueError
        except (av.FFmpegError, ValueError) as error:  # the second is a change of format in mid-stream
            cause = getattr(error, "strerror", "its format changes")
            message = f"the audio from {start:.3f} s to {end:.3f} s is damaged: {cause}"
            raise MediaError(Reason.DAMAGED, message) from None
        channels = len(parts[0][1]) if parts else stream.channels or 1
        return parts, min(channels, 2) if mix else channels, stream.rate


def _on_one_clock(packets: Iterator[Any]) -> Iterator[Any]:
    """The packets, with times that go on wherever the container's begin again."""
    shift, due = 0, None
    for packet in packets:
        if packet.pts is not None:
            if due is not None and (due - packet.pts - shift) * packet.time_base > _RESTART:
                shift = due - packet.pts
            packet.pts += shift
            due = packet.pts + (packet.duration or 0)
        yield packet


def _between(packets: Iterator[Any], start: float, end: float, mix: bool) -> Iterator[tuple[int, np.ndarray]]:
    to_float, at = None, None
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
        for raw in decoded:
            layout = "stereo" if mix and raw.layout.nb_channels > 2 else None
            to_float = to_float or av.AudioResampler("fltp", layout, threads=1)  # threads would hang a fork
            for frame in to_float.resample(raw):
                # Frames are placed by counting samples, since their own times are rounded, but for a gap.
                stated = round((frame.time or 0) * frame.rate)
                at = stated if at is None or stated - at > _GAP * frame.rate else at
                if mix and frame.pts is not None and _GAP < (at - stated) / frame.rate < _RESTART:
                    at = stated  # the sound was recorded on a faster clock than the pictures
                first, stop = round(start * frame.rate) - at, round(end * frame.rate) - at
                if first < frame.samples:
                    yield max(-first, 0), frame.to_ndarray()[:, max(first, 0) : max(stop, 0)]
                if stop <= frame.samples:
                    return
                at += frame.samples
