"""torchcodec, on the CPU or NVDEC. It is fed the plan's packets, as PyAV is."""

from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from threading import Lock
from types import ModuleType
from typing import Any

from av import VideoFrame

from prep.errors import UsageError
from prep.video.decode import Declined, planes_like
from prep.video.decode.plan import Cursor, Output, PacketRun
from prep.video.decode.pyav import NAMES_ITS_ENCODER, PyAVDecoder
from prep.video.index.frame_index import FrameIndex
from prep.video.media_file import MediaFile

_CACHE_LOCK = Lock()


def load() -> ModuleType:
    try:
        import torchcodec.decoders

        torchcodec.decoders.Demuxer  # noqa: B018  (older releases lack it)
        torchcodec._core.get_ffmpeg_library_versions()
    except (ImportError, AttributeError):
        raise UsageError("the torchcodec decoder needs: pip install 'torchcodec>=1.0'") from None
    except OSError as error:  # on import it loads torch's and CUDA's libraries, and FFmpeg's only later
        raise UsageError(
            f"torchcodec was built for another torch or CUDA than this one ({error.__cause__ or error}): "
            "install torch and torchcodec together, from the same index of pytorch.org"
        ) from None
    except RuntimeError:
        raise UsageError(
            "torchcodec cannot load FFmpeg's shared libraries: install FFmpeg (apt-get install ffmpeg)"
        ) from None
    return torchcodec


class TorchcodecDecoder(Cursor):
    def __init__(self, source: MediaFile, pyav: PyAVDecoder, like: VideoFrame, device: str) -> None:
        self._library = load().decoders
        self._source, self._like, self._on_host = source, like, device == "cpu"
        self._stream_index, self._time_base = pyav.stream.index, Fraction(pyav.stream.time_base or 1)
        self._codec = pyav.stream.codec_context.codec.canonical_name
        try:
            self._open()
            if not self._on_host and self._would_use_the_cpu(device):
                raise Declined("torchcodec would use the CPU")
            parameters = self._demuxer.streams[0].codec_parameters
            self._new_decoder = partial(
                self._library.VideoPacketDecoder, parameters, device, num_ffmpeg_threads=pyav.threads
            )
            self._decoder = self._new_decoder()
            if self._on_host and pyav.stream.codec_context.name in NAMES_ITS_ENCODER:
                self._decoder.decode(next(self._demuxer))
                self._decoder.drain()
        except (RuntimeError, ValueError, StopIteration) as error:
            raise Declined("torchcodec cannot open it") from error

    def _would_use_the_cpu(self, device: str) -> bool:
        """A packet decoder falls back without a word. Only the library's whole-file decoder tells."""
        settings = {"stream_index": self._stream_index, "device": device, "seek_mode": "approximate"}
        return bool(self._library.VideoDecoder(self._source.for_library(), **settings).cpu_fallback)

    def _open(self) -> None:
        self._demuxer = self._library.Demuxer(self._source.for_library(), streams=self._stream_index)

    def decode(self, index: FrameIndex, run: PacketRun) -> Iterator[Output]:
        if not self._on_host and self._may_drop_a_picture(index, run):
            raise Declined("open GOP or hidden frames")
        try:
            self._decoder = self._decoder or self._new_decoder()
            self._decoder.reset()
            for packet in self.packets(index, run.packets):
                yield from map(self._output, self._decoder.decode(packet))
            yield from map(self._output, self._decoder.drain())
        except (RuntimeError, ValueError, Declined) as error:
            if not self._on_host:
                self._discard_decoder()
            raise Declined(error if isinstance(error, Declined) else "torchcodec failed") from error

    def _may_drop_a_picture(self, index: FrameIndex, run: PacketRun) -> bool:
        """NVDEC's parser deals out timestamps itself, so a packet with no picture can shift the others'."""
        leading = index.entry_of[run.packets] < run.packets[0]
        hidden = (index.frame_of[run.packets] < 0) & (self._codec in ("vp8", "vp9"))
        return bool((leading | hidden).any())

    def _discard_decoder(self) -> None:
        """After a change of size it would be cached under the new size, and spoil the next such file."""
        with _CACHE_LOCK:
            capacity = self._library.get_nvdec_cache_capacity()
            self._library.set_nvdec_cache_capacity(0)
            self._decoder = None
            self._library.set_nvdec_cache_capacity(capacity)

    def _output(self, frame: Any) -> Output:
        if not self._on_host:
            # NVDEC keeps deep samples in the top bits of 16.
            y, u, v = frame.planes
            return Output(frame.pts, planes_like(self._like, y, u, v, top_aligned=True))
        if frame.pixel_format.replace("yuvj", "yuv") != self._like.format.name.replace("yuvj", "yuv"):
            raise Declined("size or format changes")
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
