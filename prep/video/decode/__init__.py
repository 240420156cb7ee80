"""The decoders, one file each. PyAV indexes every file, and decodes whatever the chosen one declines."""

import re
from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from prep.errors import UsageError, require_choice

if TYPE_CHECKING:
    from av import VideoFrame

    from prep.video.decode.plan import Output, PacketRun
    from prep.video.index.frame_index import FrameIndex

DECODERS = ("pyav", "torchcodec", "vali")  # those that run on the CPU; nvdec needs a GPU


class Declined(Exception):
    """A decoder cannot take this file or part. A build counts the short messages, so none names a file."""


class Planes(NamedTuple):
    """A YUV picture as three 2D arrays or tensors."""

    y: Any
    u: Any
    v: Any
    bits: int  # that the values span; NVDEC scales 10-bit video to 16
    like: "VideoFrame"  # PyAV's first picture of the file, for its colour tags and orientation


def planes_like(like: "VideoFrame", y: Any, u: Any, v: Any, *, top_aligned: bool = False) -> Planes:
    """A picture of another size or layout than the file's first is left to PyAV."""
    shapes = [(plane.height, plane.width) for plane in like.planes]
    if not like.format.name.startswith("yuv") or [y.shape, u.shape, v.shape] != shapes:
        raise Declined("size or format changes")
    return Planes(y, u, v, 8 * y.itemsize if top_aligned else like.format.components[0].bits, like)


class PacketDecoder(Protocol):
    """Made by its file's `open_decoder(source, pyav, like, device)`, which may decline."""

    def decode(self, index: "FrameIndex", run: "PacketRun") -> "Iterator[Output]":
        """At least the run's pictures, in showing order."""

    def close(self) -> None: ...


def decoder_for(decoder: str | None, device: str) -> str:
    """The decoder's name, which by default follows from the device."""
    if not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise UsageError(f"device is {device!r}; it must be cpu, cuda or cuda:N")
    decoder = decoder or ("pyav" if device == "cpu" else "torchcodec")
    require_choice("decoder", decoder, (*DECODERS, "nvdec"))
    if device != "cpu" and decoder == "pyav":
        raise UsageError("the pyav decoder runs on the CPU; on CUDA use nvdec, torchcodec or vali")
    if device == "cpu" and decoder == "nvdec":
        raise UsageError("the nvdec decoder runs on a GPU: set device to cuda")
    return decoder


def choose_decoder(decoder: str | None, device: str) -> str:
    """The decoder's name, once it is known to load and to run on this machine's device."""
    decoder = decoder_for(decoder, device)
    if decoder == "nvdec":
        from prep.video.decode.nvdec import require_gpu

        require_gpu(device)
    elif device != "cpu":
        import torch

        if (torch.device(device).index or 0) >= torch.cuda.device_count():
            raise UsageError(f"device is {device!r}, but torch sees {torch.cuda.device_count()} CUDA devices")
    decoder_versions(decoder)
    return decoder


def decoder_versions(decoder: str) -> dict[str, str]:
    import av

    versions = {"av": av.__version__, "ffmpeg": av.ffmpeg_version_info}
    if decoder not in ("pyav", "nvdec"):
        library = import_module(f"prep.video.decode.{decoder}").load()
        versions[library.__name__] = library.__version__
    return versions
