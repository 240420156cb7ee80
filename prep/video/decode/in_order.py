"""Decoding a file from its start, for when packets cannot be matched to frames without doing so."""

from collections.abc import Iterator
from fractions import Fraction

import av
import numpy as np
from av import VideoFrame
from av.video.stream import VideoStream

from prep.errors import MediaError, Reason
from prep.video.decode.pyav import InOrderNotes, configure, read_notes
from prep.video.index.frame_index import FOREVER, FrameIndex, entries_of
from prep.video.index.scan import MAX_REORDER, NEVER_REORDERED, check_frame_count, is_mp4, usual_step
from prep.video.media_file import MediaFile, pick_stream

# Most files that need this are short, so keeping the pictures that were counted often saves a second pass.
_KEEP_BYTES = 64 << 20


class InOrder:
    """Counts the pictures once, then finds each by counting again."""

    def __init__(self, source: MediaFile, *, deblock: bool = True) -> None:
        self._source, self._deblock = source, deblock
        self._packets: list[tuple[int | None, int, bool]] = []  # timestamp, duration, keyframe
        self._refused: set[int] = set()
        self._cut_short = False
        self._pass: Iterator[tuple[int, VideoFrame]] = iter(())
        self._next = self._kept_bytes = 0
        self._kept: list[VideoFrame] = []

    def count(self, stream: VideoStream) -> FrameIndex:
        """Decode the whole of a freshly opened stream."""
        made_by = []
        for frame in self._decode(stream):
            made_by.append(min(max(frame.pts or 0, 0), len(self._packets) - 1))
            if frame.is_corrupt:
                self._refused.add(made_by[-1])
            self._kept_bytes += sum(plane.buffer_size for plane in frame.planes)
            if self._kept_bytes <= _KEEP_BYTES:
                self._kept.append(frame)
        if not made_by:
            raise MediaError(Reason.DAMAGED, "no frame of the video decodes")
        self._next = len(made_by)
        return self._index(stream, np.array(made_by))

    def picture(self, frame: int) -> VideoFrame:
        """Going forward continues the current pass; going back starts another."""
        if frame < len(self._kept):
            return self._kept[frame]
        if frame < self._next:
            self._pass = self._another_pass()
        for number, picture in self._pass:
            self._next = number + 1
            if number == frame:
                return picture
        raise MediaError(Reason.UNREADABLE, "the file changed while it was read")

    def _another_pass(self) -> Iterator[tuple[int, VideoFrame]]:
        with self._source.open() as container:
            yield from enumerate(self._decode(pick_stream(container)))

    def _decode(self, stream: VideoStream) -> Iterator[VideoFrame]:
        context, self._packets = configure(stream, threads=1, deblock=self._deblock), []
        notes = InOrderNotes(read_notes(self._source, stream), stream)
        for packet in self._numbered(stream):
            self._source.beat()
            if packet is not None:
                notes.feed(packet)
            try:
                yield from map(notes.attach, context.decode(packet))
            except av.FFmpegError:
                self._refused.add(len(self._packets) - 1)

    def _numbered(self, stream: VideoStream) -> Iterator[av.Packet | None]:
        """The packets, then None. Each timestamp becomes the packet's number, which its picture inherits."""
        try:
            for packet in stream.container.demux(stream):  # type: ignore[attr-defined]
                if packet.is_corrupt and is_mp4(stream):
                    self._cut_short = True
                    break
                if packet.size:
                    time = packet.dts if packet.pts is None else packet.pts
                    packet.pts = len(self._packets)
                    check_frame_count(packet.pts + 1)
                    self._packets.append((time, packet.duration or 0, packet.is_keyframe))
                    if packet.is_corrupt:
                        self._refused.add(packet.pts)
                    yield packet
        except av.FFmpegError:
            self._cut_short = True
        yield None

    def _index(self, stream: VideoStream, made_by: np.ndarray) -> FrameIndex:
        """An index in which each frame is its own packet, and damage is already followed through."""
        times, durations, keys = zip(*self._packets, strict=True)
        ticks, restarts = _ticks(stream, [times[packet] for packet in made_by])
        # Damage lasts until a keyframe has been decoded and shown. Frames before the first one count too.
        frames = np.arange(len(made_by))
        is_key = np.array(keys)[made_by]
        entry_of = entries_of(is_key, frames)
        refused = np.cumsum(np.isin(np.arange(-1, len(keys)), list(self._refused - {-1})))
        since = made_by[np.maximum(entry_of, 0)]
        damaged = (refused[made_by + 1] > refused[since]) | ((entry_of < 0) & any(keys))
        origin = times[made_by[0]]
        if stream.container.format.name == "avi" and origin is not None:
            # AVI only counts its frames, and FFmpeg guesses their times too late when there are B-frames.
            origin += (stream.start_time or 0) - (times[0] or 0)
        last = durations[made_by[-1]]
        return FrameIndex(
            time_base=Fraction(stream.time_base or 1),
            ticks=ticks,
            end=int(ticks[-1]) + (last if last > 0 else usual_step(stream, ticks)),
            packet_of=frames,
            pts=frames,
            size=np.zeros_like(frames),
            last_use=np.full_like(frames, FOREVER),
            entry_of=np.maximum(entry_of, 0),
            damaged=damaged,
            truncated=self._cut_short,
            origin=origin,
            clock_restarts=restarts,
        )


def _ticks(stream: VideoStream, times: list[int | None]) -> tuple[np.ndarray, bool]:
    """Rising times from 0 for pictures in showing order, and whether the container's clock restarts.

    The times keep all that the container got right.
    """
    known = np.array([time for time in times if time is not None and abs(time) < 2**61], np.int64)
    if len(known) < len(times):
        return np.arange(len(times)) * usual_step(stream, known[:0]), False
    step = usual_step(stream, np.sort(known))
    slack = 0 if stream.codec_context.codec.canonical_name in NEVER_REORDERED else 2 * MAX_REORDER * step
    # A time far outside those of its two neighbours is damaged, and is put between them.
    before, middle, after = known[:-2], known[1:-1], known[2:]
    stray = (before < after) & ((middle > after + slack) | (middle < before - slack))
    middle[stray] = (before[stray] + after[stray]) // 2
    # Times in decoding order are right as a set. Sorting must not cross a point where the clock restarts.
    restarts = np.flatnonzero(np.diff(known) < -2 * MAX_REORDER * step) + 1
    steps = np.diff(np.concatenate([np.sort(part) for part in np.split(known, restarts)]))
    # A frame that repeats a time still needs a step of its own. The next long steps give that back, so that
    # one damaged timestamp does not delay the rest of the video.
    owed = 0
    for at in np.flatnonzero((steps <= 0) | (steps > 1.5 * step)).tolist():
        if steps[at] <= 0:
            owed += step if steps[at] == 0 else 0
            steps[at] = step
        else:
            repaid = min(owed, steps[at] - step)
            owed, steps[at] = owed - repaid, steps[at] - repaid
    return np.concatenate(([0], np.cumsum(steps))), len(restarts) > 0
