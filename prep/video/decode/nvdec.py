"""NVDEC through the driver alone: only the wanted pictures leave the card, as the planes that PyAV gives.

The other libraries copy every decoded picture with a CUDA kernel, for which processes must take turns, and
none of them asks NVDEC whether it met damage.
"""

from collections.abc import Callable, Iterable, Iterator
from ctypes import byref, c_void_p
from typing import Any

import av
from av.bitstream import BitStreamFilterContext
from av.video.reformatter import ColorRange

from prep.errors import UsageError
from prep.video.decode import Declined, Planes, cuvid, planes_like
from prep.video.decode.packets import PacketRun
from prep.video.decode.pyav import PyAVDecoder
from prep.video.decode.verify import Output
from prep.video.index.frame_index import FrameIndex
from prep.video.media_file import MediaFile

_REORDERING = ("h264", "hevc")
_UNSPECIFIED = (0, 2)
_START_CODE = b"\0\0\0\1"


def load() -> None:
    try:
        cuvid.libraries()
    except OSError as error:
        raise UsageError(
            f"the nvdec decoder needs NVIDIA's driver for Linux with its video library ({error}); "
            "in a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility,video"
        ) from None


def require_gpu(device: str) -> None:
    try:
        cuvid.device(_number(device))
    except Declined as error:
        raise UsageError(f"device {device!r} cannot be used: {error}; nvidia-smi lists the GPUs") from None


def _number(device: str) -> int:
    return int(device.partition(":")[2] or 0)


class NvdecDecoder:
    """It takes only codecs whose standards fix every bit of the pictures."""

    def __init__(self, source: MediaFile, pyav: PyAVDecoder, like: av.VideoFrame, device: str) -> None:
        load()  # a node of a cluster may lack it
        self._pyav, self._like, self._gpu = pyav, like, _number(device)
        self._codec = pyav.stream.codec_context.codec.canonical_name
        if self._codec not in cuvid.CODECS or like.width % 2 or like.height % 2:
            raise Declined

    def decode(self, index: FrameIndex, run: PacketRun) -> Iterator[Output]:
        wanted = set(index.pts[index.packet_of[run.frames]].tolist())
        packets = with_headers(self._pyav.packets(index, run.packets))
        with cuvid.borrowed_session(self._gpu, self._codec, self._like.format.components[0].bits) as session:
            yield from _Parser(self._gpu, self._codec, session, self._like, wanted).outputs(packets)

    def close(self) -> None:
        """The container is PyAV's, and sessions outlive files."""


class _Parser:
    """One run through the driver's parser, which calls back for each sequence header and picture."""

    def __init__(
        self, gpu: int, codec: str, session: cuvid.Session, like: av.VideoFrame, wanted: set[int]
    ) -> None:
        self._gpu, self._codec, self._session, self._like, self._wanted = gpu, codec, session, like, wanted
        self._pts: int | None = None  # of the packet being parsed
        self._pts_in: dict[int, int | None] = {}  # by surface
        self._unchecked: set[int] = set()
        self._corner = 0, 0
        self._ready: list[Output] = []
        self._error: BaseException | None = None

    def outputs(self, packets: Iterable[tuple[int | None, bytes]]) -> Iterator[Output]:
        handle, settings = c_void_p(), cuvid.ParserSettings(cuvid.CODECS[self._codec], cuvid.SURFACES)
        callbacks = map(self._callback, (self._on_sequence, self._on_coded, self._on_shown))
        settings.on_sequence, settings.on_coded, settings.on_shown = callbacks
        cuvid.call("cuvidCreateVideoParser", byref(handle), byref(settings))
        try:
            for self._pts, data in packets:
                yield from self._parse(handle, cuvid.Packet(cuvid.END_OF_PICTURE, len(data), data))
            yield from self._parse(handle, cuvid.Packet(cuvid.END_OF_STREAM))
        finally:
            cuvid.call("cuvidDestroyVideoParser", handle)

    def _parse(self, handle: c_void_p, packet: cuvid.Packet) -> list[Output]:
        with cuvid.on_gpu(self._gpu):
            try:
                cuvid.call("cuvidParseVideoData", handle, byref(packet))
            finally:
                if self._error:
                    raise self._error
        ready, self._ready = self._ready, []
        return ready

    def _callback(self, handler: Callable[[int], int | None]) -> object:
        def guarded(_: int, address: int) -> int:
            try:
                return 0 if self._error else handler(address) or 1
            except BaseException as error:  # noqa: BLE001  it cannot pass through C, so `_parse` raises it
                self._error = error
                return 0

        return cuvid.Callback(guarded)

    def _on_sequence(self, address: int) -> int:
        sequence, like = cuvid.Sequence.from_address(address), self._like
        left, top, right, bottom = sequence.shown
        found = right - left, bottom - top, 8 + sequence.extra_bits, sequence.chroma
        if found != (like.width, like.height, like.format.components[0].bits, cuvid.CHROMA_420):
            raise Declined("the stream changes its size or format")
        if self._codec in _REORDERING and not _is_coloured_like(sequence, like):
            raise Declined("the stream changes its colours")
        self._corner = left, top
        self._session.fit(sequence)
        return cuvid.SURFACES

    def _on_coded(self, address: int) -> None:
        surface = cuvid.Coded.from_address(address).surface
        if surface in self._unchecked:
            self._session.require_whole(surface)
        self._session.start(address)
        self._pts_in[surface] = self._pts
        self._unchecked.add(surface)

    def _on_shown(self, address: int) -> None:
        shown = cuvid.Shown.from_address(address)
        if not shown.progressive or shown.surface not in self._pts_in:
            raise Declined("a picture is interlaced, or was not decoded")
        # The parser's own timestamps are dealt out in rising order, so one dropped picture shifts the rest.
        pts = self._pts_in[shown.surface] if self._codec in _REORDERING else self._pts
        if pts in self._wanted:
            self._ready.append(Output(pts, self._download(shown.surface)))
        else:
            self._ready.append(Output(pts, ...))  # it counts as decoded, and nobody looks at it

    def _download(self, surface: int) -> Planes:
        luma, chroma = self._session.download(surface)
        while self._unchecked:  # every picture that this one can depend on
            self._session.require_whole(self._unchecked.pop())
        left, top = self._corner
        right, bottom = left + self._like.width, top + self._like.height
        chroma = chroma[top // 2 : bottom // 2, left:right]
        return planes_like(self._like, luma[top:bottom, left:right], chroma[:, 0::2], chroma[:, 1::2])


def _is_coloured_like(sequence: Any, like: av.VideoFrame) -> bool:
    """Where the stream leaves a tag unspecified, the container's holds for all pictures."""
    tags = (sequence.matrix, like.colorspace), (sequence.transfer, like.color_trc)
    same_range = bool(sequence.signal & cuvid.FULL_RANGE) == (like.color_range == ColorRange.JPEG)
    return same_range and all(own in (first, *_UNSPECIFIED) for own, first in tags)


def with_headers(packets: Iterable[av.Packet]) -> Iterator[tuple[int | None, bytes]]:
    """Each packet's time and bytes, as a stream that can be decoded without its container."""
    start_codes = None
    for number, packet in enumerate(packets):
        data, context = bytes(packet), packet.stream.codec_context
        codec = context.codec.canonical_name
        if codec in _REORDERING:
            try:
                start_codes = start_codes or BitStreamFilterContext(f"{codec}_mp4toannexb", packet.stream)
                data = b"".join(map(bytes, start_codes.filter(av.Packet(data))))
            except av.FFmpegError as error:
                raise Declined from error
        yield packet.pts, data if number else _headers(codec, context.extradata or b"") + data


def _headers(codec: str, extradata: bytes) -> bytes:
    """FFmpeg's filter gives H.264's parameter sets to IDR pictures alone, and an open GOP has none."""
    if extradata.startswith((_START_CODE, _START_CODE[1:])):
        return extradata
    headers, at = b"", 5
    if codec == "h264":
        for count_mask in (0x1F, 0xFF):  # sequence sets, then picture sets
            count, at = int.from_bytes(extradata[at : at + 1]) & count_mask, at + 1
            for _ in range(count):
                end = at + 2 + int.from_bytes(extradata[at : at + 2])
                headers, at = headers + _START_CODE + extradata[at + 2 : end], end
    return headers


open_decoder = NvdecDecoder
