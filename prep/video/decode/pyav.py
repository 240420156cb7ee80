"""The default decoder: FFmpeg on the CPU, through PyAV."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction

import av
from av.video.codeccontext import VideoCodecContext
from av.video.stream import VideoStream

from prep.errors import MediaError, Reason
from prep.video.decode.cursor import Cursor
from prep.video.decode.packets import PacketRun
from prep.video.decode.verify import Output
from prep.video.index.frame_index import FrameIndex
from prep.video.index.scan import demux
from prep.video.media_file import MAX_FRAME_PIXELS, MediaFile, pick_stream

# Their first packet names the encoder, and FFmpeg decodes around known encoders' faults.
NAMES_ITS_ENCODER = ("h264", "mpeg4")


def configure(stream: VideoStream, threads: int) -> VideoCodecContext:
    context = stream.codec_context
    if not context.is_open:
        context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        if context.name == "hevc":  # the others flag what they conceal; this one would pass it silently
            context.options["err_detect"] = "explode"
        context.thread_count, context.thread_type = threads, "AUTO"
    return context


class PyAVDecoder(Cursor):
    """It also owns the open container, which the scan reads too."""

    def __init__(self, source: MediaFile, threads: int) -> None:
        self._source, self.threads = source, threads
        self._container = source.open()
        self.stream = pick_stream(self._container)
        self._unread = True
        self.opening: av.Packet | None = None  # the stream's first packet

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
        context = configure(self.from_start(), self.threads)
        with suppress(av.FFmpegError):
            for packet in self._container.demux(self.stream):
                outputs = _outputs(context, packet, None)
                if packet.is_keyframe and not (in_order or packet.is_discard):
                    outputs += _outputs(context, None, None)
                    context.flush_buffers()
                for output in outputs:
                    if output.picture is not None:
                        return output.picture
        raise MediaError(Reason.DAMAGED, "no frame of the video decodes")

    def decode(self, index: FrameIndex, run: PacketRun) -> Iterator[Output]:
        context = None
        for packet in self.packets(index, run.packets):
            context = context or self._reset(packet)
            yield from _outputs(context, packet, packet.pts)
        assert context is not None
        yield from _outputs(context, None, packet.pts)

    def _reset(self, first: av.Packet) -> VideoCodecContext:
        context = self.stream.codec_context
        if not context.is_open:
            configure(self.stream, self.threads)
            if self.opening and self.opening.pts != first.pts and context.name in NAMES_ITS_ENCODER:
                context.skip_frame = "ALL"
                with suppress(av.FFmpegError):
                    context.decode(self.opening)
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
        self._packets = iter(())
        self._container.close()


def _outputs(context: VideoCodecContext, packet: av.Packet | None, pts: int | None) -> list[Output]:
    try:
        return [Output(frame.pts, frame, frame.is_corrupt) for frame in context.decode(packet)]
    except av.FFmpegError:
        return [Output(pts, None, damaged=True)]
