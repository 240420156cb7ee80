"""NVDEC through the FFmpeg of the `av` wheel, which needs only NVIDIA's driver.

FFmpeg's usual decoders read the stream, and hand each picture to the card. So order, times and colour tags
are as on the CPU. Its `*_cuvid` decoders only tell us what a card can do: they would make the hardware
decoder anew for each run, and let NVIDIA's parser deal out timestamps, which one dropped picture shifts.
"""

import os
from collections.abc import Iterator
from functools import cache
from typing import Any, cast

import av
import numpy as np
from av import VideoFrame
from av.codec.hwaccel import HWAccel
from av.video.codeccontext import VideoCodecContext

from prep.errors import UsageError
from prep.video.decode import Declined, Planes, planes_like
from prep.video.decode.plan import Output, PacketRun
from prep.video.decode.pyav import COLOUR_TAGS, PyAVDecoder
from prep.video.index.frame_index import FrameIndex
from prep.video.media_file import MAX_FRAME_PIXELS, MediaFile

_SIDES = {  # the smallest and the largest
    "av1": (128, 8192),
    "h264": (48, 4096),
    "hevc": (144, 8192),
    "mpeg2video": (48, 4080),
    "mpeg4": (48, 2032),
    "vp8": (48, 4096),
    "vp9": (128, 8192),
}
_EXACT = ("h264", "hevc", "vp8", "vp9", "av1")  # their standards fix every bit of the pictures
_FORMATS = ("yuv420p", "yuvj420p", "yuv420p10le", "yuv420p12le")
_BITS = {"nv12": 8, "p010le": 10, "p012le": 12, "p016le": 12}


def gpu_number(device: str) -> int:
    return int(device.partition(":")[2] or 0)


@cache
def card_decodes(device: str, codec: str, pixel_format: str = "yuv420p") -> bool:
    """Opening one of these decoders asks the driver. The H100 and H200, for example, have no AV1."""
    try:
        context = cast(VideoCodecContext, av.CodecContext.create(f"{codec.removesuffix('video')}_cuvid", "r"))
        context.options, context.pix_fmt = {"gpu": str(gpu_number(device))}, pixel_format
        context.open()
    except (av.FFmpegError, ValueError):  # the second: this FFmpeg was built without it
        return False
    return True


def require_gpu(device: str) -> None:
    if not card_decodes(device, "h264"):
        raise UsageError(
            f"the nvdec decoder cannot use {device!r}: it needs a GPU that nvidia-smi lists, and the driver's"
            " video library; in a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility,video"
        )


def require_fit(device: str, codec: str, first: VideoFrame) -> None:
    """Decline, for any library, what NVDEC does not take. Some would use the CPU without saying so."""
    name, bits = first.format.name, first.format.components[0].bits
    if codec not in _SIDES or name not in _FORMATS or (bits > 8 and codec not in ("hevc", "vp9", "av1")):
        raise Declined(f"{codec} in {name}")
    if first.interlaced_frame:
        raise Declined("interlaced")
    smallest, largest = _SIDES[codec]
    if not all(smallest <= side <= largest for side in (first.width, first.height)):
        raise Declined(f"{codec} outside {smallest} to {largest} px")
    # Where FFmpeg cannot ask the card at all, the other libraries may still use it.
    if card_decodes(device, "h264") and not card_decodes(device, codec, name):
        raise Declined(f"this GPU has no {bits}-bit {codec}")


@cache
def _accelerator(device: str, pid: int) -> tuple[HWAccel, HWAccel]:
    """Settings for decoders, and a hold on the card's primary context, which spares each making its own.

    FFmpeg refuses that context when torch has started it, with other flags than it wants.
    """

    def held(primary: str) -> tuple[HWAccel, HWAccel]:
        options: dict[str, object] = {"primary_ctx": primary}
        settings = HWAccel("cuda", str(gpu_number(device)), False, options, is_hw_owned=True)
        return settings, settings.create(av.Codec("h264", "r"))

    try:
        return held("1")
    except av.FFmpegError:
        return held("0")


def _context_on(device: str, codec: str) -> Any:
    """A decoder whose pictures stay on the card."""
    context = av.CodecContext.create(codec, "r", _accelerator(device, os.getpid())[0])
    if not context.is_hwaccel:
        raise Declined(f"FFmpeg has no {codec} for CUDA")
    return context


class NvdecDecoder:
    """Only the wanted pictures leave the card, as the planes that PyAV gives."""

    def __init__(self, source: MediaFile, pyav: PyAVDecoder, like: VideoFrame, device: str) -> None:
        self._pyav, self._like = pyav, like
        codec = pyav.stream.codec_context.codec.canonical_name
        if codec not in _EXACT:
            raise Declined(f"{codec} is not exact")
        if like.width % 2 or like.height % 2:
            raise Declined("odd size")
        try:
            self._context = _context_on(device, codec)
        except av.FFmpegError as error:
            raise Declined(f"CUDA did not start: {error.strerror}") from error
        # PyAV has set this to cuda, from which FFmpeg's AV1 decoder would conclude that the card is set up.
        self._context.pix_fmt = like.format.name
        self._context.extradata = pyav.stream.codec_context.extradata
        self._context.options, self._context.thread_count = {"max_pixels": str(MAX_FRAME_PIXELS)}, 1
        if codec == "hevc":
            self._context.options["err_detect"] = "explode"
        for tag in COLOUR_TAGS:  # the container's hold where the stream has none
            setattr(self._context, tag, getattr(like, tag))

    def decode(self, index: FrameIndex, run: PacketRun) -> Iterator[Output]:
        wanted = set(index.pts[index.packet_of[run.frames]].tolist())
        try:
            for picture in self._pictures(self._pyav.packets(index, run.packets)):
                # One that is not wanted counts as decoded, and nobody looks at it.
                planes = self._download(picture) if picture.pts in wanted else ...
                yield Output(picture.pts, planes, picture.is_corrupt)
        except av.FFmpegError as error:
            raise Declined(f"FFmpeg: {error.strerror}") from error

    def _pictures(self, packets: Iterator[av.Packet]) -> Iterator[VideoFrame]:
        self._context.flush_buffers()
        for packet in packets:
            yield from self._context.decode(packet)
        yield from self._context.decode(None)

    def _download(self, picture: Any) -> Planes:
        like, bits = self._like, self._like.format.components[0].bits
        if any(getattr(picture, tag) != getattr(like, tag) for tag in (*COLOUR_TAGS, "interlaced_frame")):
            raise Declined("colours or interlacing change")
        picture = picture.reformat(format=picture.sw_format, threads=1)
        if _BITS.get(picture.format.name) != bits:
            raise Declined("size or format changes")
        dtype: Any = np.uint8 if bits == 8 else np.uint16
        luma, chroma = (np.frombuffer(plane, dtype).reshape(plane.height, -1) for plane in picture.planes)
        luma, chroma = luma[:, : picture.width], chroma[:, : picture.width]
        if bits > 8:  # NVDEC keeps deep samples in the top bits of 16
            luma, chroma = luma >> 16 - bits, chroma >> 16 - bits
        return planes_like(like, luma, chroma[:, 0::2], chroma[:, 1::2])

    def close(self) -> None:
        """The container is PyAV's."""
        del self._context


open_decoder = NvdecDecoder
