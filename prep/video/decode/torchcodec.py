"""torchcodec, on the CPU or NVDEC. It is fed the plan's packets, as PyAV is."""

from collections.abc import Iterator
from fractions import Fraction
from types import ModuleType
from typing import Any

from av import VideoFrame

from prep.errors import UsageError
from prep.video.decode import Declined, planes_like
from prep.video.decode.cursor import Cursor
from prep.video.decode.packets import PacketRun
from prep.video.decode.pyav import NAMES_ITS_ENCODER, PyAVDecoder
from prep.video.decode.verify import Output
from prep.video.index.frame_index import FrameIndex
from prep.video.media_file import MediaFile


def load() -> ModuleType:
    try:
        import torchcodec.decoders

        torchcodec.decoders.Demuxer  # noqa: B018  (older releases lack it)
        torchcodec._core.get_ffmpeg_library_versions()
    except (ImportError, AttributeError):
        raise UsageError("the torchcodec decoder needs: pip install 'torchcodec>=1.0'") from None
    except (OSError, RuntimeError):
        raise UsageError(
            "torchcodec cannot load FFmpeg's shared libraries: install FFmpeg (apt-get install ffmpeg)"
        ) from None
    return torchcodec


class TorchcodecDecoder(Cursor):
    def __init__(self, source: MediaFile, pyav: PyAVDecoder, like: VideoFrame, device: str) -> None:
        self._library = load().decoders
        self._source, self._like, self._on_host = source, like, device == "cpu"
        self._stream_index, self._time_base = pyav.stream.index, Fraction(pyav.stream.time_base or 1)
        try:
            self._open()
            parameters = self._demuxer.streams[0].codec_parameters
            self._decoder = self._library.VideoPacketDecoder(
                parameters, device, num_ffmpeg_threads=pyav.threads
            )
            if self._on_host and pyav.stream.codec_context.name in NAMES_ITS_ENCODER:
                self._decoder.decode(next(self._demuxer))
                self._decoder.drain()
        except (RuntimeError, ValueError, StopIteration) as error:
            raise Declined from error

    def _open(self) -> None:
        self._demuxer = self._library.Demuxer(self._source.for_library(), streams=self._stream_index)

    def decode(self, index: FrameIndex, run: PacketRun) -> Iterator[Output]:
        try:
            self._decoder.reset()
            for packet in self.packets(index, run.packets):
                yield from map(self._output, self._decoder.decode(packet))
            yield from map(self._output, self._decoder.drain())
        except (RuntimeError, ValueError) as error:
            raise Declined from error

    def _output(self, frame: Any) -> Output:
        if not self._on_host:
            # NVDEC keeps deep samples in the top bits of 16.
            y, u, v = frame.planes
            return Output(frame.pts, planes_like(self._like, y, u, v, top_aligned=True))
        if frame.pixel_format.replace("yuvj", "yuv") != self._like.format.name.replace("yuvj", "yuv"):
            raise Declined
        y, u, v = (plane.numpy() for plane in frame.planes)
        return Output(frame.pts, planes_like(self._like, y, u, v))

    def _seek(self, pts: int | None) -> Iterator[Any]:
        if pts is None:
            self._open()
        else:
            self._demuxer.seek(float(pts * self._time_base))
        return (packet for packet in self._demuxer if self._size(packet))

    def _size(self, packet: Any) -> int:
        return packet.data.numel()

    def close(self) -> None:
        self._packets = iter(())
        del self._demuxer, self._decoder


open_decoder = TorchcodecDecoder
