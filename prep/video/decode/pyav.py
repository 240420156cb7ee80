"""The default decoder: FFmpeg on the CPU, through PyAV."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import cast

import av
from av.video.codeccontext import VideoCodecContext
from av.video.stream import VideoStream

from prep.errors import MediaError, Reason
from prep.video.decode.plan import Cursor, Output, PacketRun
from prep.video.index.aperture import read_aperture
from prep.video.index.bitstream import classifier
from prep.video.index.frame_index import FrameIndex
from prep.video.index.scan import demux
from prep.video.index.sei import Orientation, Turns
from prep.video.media_file import MAX_FRAME_PIXELS, MediaFile, pick_stream
from prep.video.render.look import Notes

# In these codecs the first packet names the encoder. FFmpeg must see it to work around that encoder's faults.
NAMES_ITS_ENCODER = ("h264", "mpeg4")
COLOUR_TAGS = ("colorspace", "color_range", "color_primaries", "color_trc")
# FFmpeg's own decoders for these codecs ignore WebM's alpha.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


def _has_separate_alpha(stream: VideoStream) -> bool:
    flagged = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    return flagged and stream.codec_context.name in _ALPHA_DECODERS


def read_notes(source: MediaFile, stream: VideoStream) -> Notes:
    """The notes that hold for all of the stream's pictures."""
    with source.file() as file:
        return Notes(read_aperture(file, stream), separate_alpha=_has_separate_alpha(stream))


class InOrderNotes:
    """Attaches their notes to the pictures of a decode that is fed every packet from the first."""

    def __init__(self, notes: Notes, stream: VideoStream) -> None:
        context = stream.codec_context
        self._notes, self._turns = notes, Turns(context.name)
        self._classify = classifier(context) if context.name in ("h264", "hevc") else None
        self._messages: dict[int | None, Orientation] = {}  # by timestamp

    def feed(self, packet: av.Packet) -> None:
        if self._classify and packet.size and (message := self._classify(packet).orientation):
            self._messages[packet.pts] = message
            if packet.is_discard:  # an edit list hides its picture
                self._turns.next(message)

    def attach(self, picture: av.VideoFrame) -> av.VideoFrame:
        turn = self._turns.next(self._messages.get(picture.pts)) if self._messages else None
        return self._notes._replace(turn=turn).attach(picture)


def configure(stream: VideoStream, threads: int, *, deblock: bool = True) -> VideoCodecContext:
    """The decoder for the stream. The caller must keep it, because it is not always the stream's own."""
    context = stream.codec_context
    if _has_separate_alpha(stream):
        context = cast(VideoCodecContext, av.CodecContext.create(_ALPHA_DECODERS[context.name], "r"))
        for tag in COLOUR_TAGS:
            setattr(context, tag, getattr(stream.codec_context, tag))
    if not context.is_open:
        context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        if context.name == "hevc":  # other decoders flag the damage that they conceal, but this one does not
            context.options["err_detect"] = "explode"
        if not deblock:
            context.options["skip_loop_filter"] = "all"
        context.thread_count, context.thread_type = threads, "AUTO"
    return context


class PyAVDecoder(Cursor):
    """It also owns the open container, which the scan reads too."""

    def __init__(self, source: MediaFile, threads: int, *, deblock: bool = True) -> None:
        self._source, self.threads, self.deblock = source, threads, deblock
        self._container = source.open()
        self.stream = pick_stream(self._container)
        self._notes = read_notes(source, self.stream)
        self._context: VideoCodecContext | None = None
        self._unread = True
        self.kept: tuple[object, list[av.Packet]] = (
            None,
            [],
        )  # an index's `pts`, and the stream's first packets

    def from_start(self) -> VideoStream:
        """The stream, at its first packet and with a decoder that has seen nothing."""
        if not self._unread:
            self.close()
            self._container = self._source.open()
            self.stream = pick_stream(self._container)
        self._unread, self._index = False, None
        return self.stream

    def moved(self) -> VideoStream:
        """The stream, for a caller that will seek in it."""
        self._index = None
        return self.stream

    @property
    def pixel_aspect(self) -> Fraction:
        """The container's word comes before the codec's, which is known once a frame is decoded."""
        return Fraction(self.stream.sample_aspect_ratio or self.stream.codec_context.sample_aspect_ratio or 1)

    def first_picture(self, *, in_order: bool) -> av.VideoFrame:
        """The first picture shown, or, which is quicker, the first keyframe's."""
        context = self._context = configure(self.from_start(), self.threads, deblock=self.deblock)
        notes = InOrderNotes(self._notes, self.stream)
        with suppress(av.FFmpegError):
            for packet in self._container.demux(self.stream):
                notes.feed(packet)
                outputs = _outputs(context, packet, None)
                if packet.is_keyframe and not (in_order or packet.is_discard):
                    outputs += _outputs(context, None, None)
                    context.flush_buffers()
                for output in outputs:
                    if output.picture is not None:
                        return notes.attach(output.picture)
        raise MediaError(Reason.DAMAGED, "no frame of the video decodes")

    def packets(self, index: FrameIndex, numbers: list[int]) -> Iterator[av.Packet]:
        scanned, kept = self.kept
        if scanned is index.pts and numbers[-1] < len(kept):
            return map(kept.__getitem__, numbers)
        return super().packets(index, numbers)

    def decode(self, index: FrameIndex, run: PacketRun) -> Iterator[Output]:
        for output in self._decode(index, run):
            if output.picture is not None and (index.turns or any(self._notes)):
                packet = index.packet_with(output.pts)
                turn = None if packet is None else index.turns.get(packet)
                self._notes._replace(turn=turn).attach(output.picture)
            yield output

    def _decode(self, index: FrameIndex, run: PacketRun) -> Iterator[Output]:
        context = None
        for packet in self.packets(index, run.packets):
            context = context or self._reset(packet)
            yield from _outputs(context, packet, packet.pts)
        assert context is not None
        yield from _outputs(context, None, packet.pts)

    def _reset(self, first: av.Packet) -> VideoCodecContext:
        context = self._context = self._context or configure(self.stream, self.threads, deblock=self.deblock)
        opening = next(iter(self.kept[1]), None)
        skips_opening = opening and opening.pts != first.pts
        if skips_opening and not context.is_open and context.name in NAMES_ITS_ENCODER:
            context.skip_frame = "ALL"
            with suppress(av.FFmpegError):
                context.decode(opening)
                context.decode(None)
            context.skip_frame = "DEFAULT"
        context.flush_buffers()
        return context

    def _seek(self, pts: int | None) -> Iterator[av.Packet]:
        with suppress(av.FFmpegError):  # what cannot be reached shows as a missing packet
            if pts is None:
                self.from_start()
            else:
                self._container.seek(pts, stream=self.stream)
            yield from demux(self.stream)

    def _size(self, packet: av.Packet) -> int:
        return packet.size

    def close(self) -> None:
        self._packets, self._context = iter(()), None
        self._container.close()


def _outputs(context: VideoCodecContext, packet: av.Packet | None, pts: int | None) -> list[Output]:
    try:
        return [Output(frame.pts, frame, frame.is_corrupt) for frame in context.decode(packet)]
    except av.FFmpegError:
        return [Output(pts, None, damaged=True)]
