"""VALI, on the CPU or NVDEC. It takes no packets, so it decodes all from a run's keyframe on."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
from av import VideoFrame

from prep.errors import UsageError
from prep.video.decode import Declined, Planes, planes_like
from prep.video.decode.nvdec import gpu_number
from prep.video.decode.plan import Output, PacketRun
from prep.video.decode.pyav import PyAVDecoder
from prep.video.index.frame_index import FrameIndex
from prep.video.media_file import MediaFile

# Decoding through this many frames is about as quick as a seek, which opens the codec again.
_NEAR = 8
_FORMATS = ("yuv420p", "yuvj420p", "yuv422p", "yuv444p", "yuv420p10le", "yuv420p12le")


def load() -> ModuleType:
    try:
        import python_vali
    except (ImportError, RuntimeError):
        raise UsageError("the vali decoder needs: pip install python_vali (Linux on x86-64)") from None
    python_vali.SetFFMpegLogLevel(python_vali.FfmpegLogLevel.PANIC)
    return python_vali


class ValiDecoder:
    def __init__(self, source: MediaFile, pyav: PyAVDecoder, like: VideoFrame, device: str) -> None:
        if like.format.name not in _FORMATS:
            raise Declined(f"VALI has no {like.format.name}")
        self._library, self._source, self._like = load(), source, like
        self._stream_index, self._start = pyav.stream.index, pyav.stream.start_time or 0
        self._gpu = -1 if device == "cpu" else gpu_number(device)
        self._seeks = True
        self._open()
        # VALI writes every picture into this one buffer.
        if self._gpu < 0:
            self._buffer: Any = np.empty(self._decoder.HostFrameSize, np.uint8)
        else:
            self._buffer = self._library.Surface.Make(self._decoder.Format, *self._size, self._gpu)

    @property
    def _size(self) -> tuple[int, int]:
        return self._decoder.Width, self._decoder.Height

    def _open(self) -> None:
        self._file = self._source.for_library()  # VALI keeps no reference to it
        try:
            self._decoder = self._library.PyDecoder(self._file, {}, gpu_id=self._gpu)
        except (RuntimeError, ValueError) as error:
            raise Declined("VALI cannot open it") from error
        self._pts: int | None = None  # of the picture in the buffer
        if (self._decoder.StreamIndex, *self._size) != (
            self._stream_index,
            self._like.width,
            self._like.height,
        ):
            raise Declined("VALI sees another stream or size")
        if self._gpu >= 0 and (not self._decoder.IsAccelerated or self._size[0] % 2 or self._size[1] % 2):
            raise Declined("odd size" if self._decoder.IsAccelerated else "VALI would use the CPU")

    def decode(self, index: FrameIndex, run: PacketRun) -> Iterator[Output]:
        try:
            self._reach(index, run.packets[0])
            while True:
                yield Output(self._pts, self._planes())
                self._advance()
        except (RuntimeError, Declined) as error:
            self._pts = 2**63  # wherever it is, the next run starts afresh
            raise Declined(error if isinstance(error, Declined) else "VALI failed") from error

    def _reach(self, index: FrameIndex, entry: int) -> None:
        """Stop at the keyframe. In some containers seeks land early, which will do, or late."""
        goal = int(index.pts[entry])
        if self._pts is not None and self._pts >= goal:
            self._open()
        here = index.packet_with(self._pts) or 0
        if self._seeks and index.frame_of[entry] >= 0 and (index.first_frame or entry - here > _NEAR):
            seconds = float((goal - self._start) * index.time_base)
            try:
                self._advance(self._library.SeekContext(seek_ts=seconds))
                self._seeks = self._pts is not None and self._pts <= goal
            except Declined:
                self._seeks = False
            if not self._seeks:
                self._open()
        while self._pts is None or self._pts < goal:
            self._advance()
        if self._pts != goal and self._seeks and index.frame_of[entry] >= 0:
            raise Declined("VALI missed a keyframe")

    def _advance(self, seek: Any = None) -> None:
        data = self._library.PacketData()
        decode = self._decoder.DecodeSingleFrame if self._gpu < 0 else self._decoder.DecodeSingleSurface
        success, outcome = decode(self._buffer, data, seek)
        if not success or outcome != self._library.TaskExecInfo.SUCCESS:
            raise Declined("VALI failed")
        if self._size != (self._like.width, self._like.height):
            raise Declined("size or format changes")
        self._pts = data.pts

    def _planes(self) -> Planes:
        """A copy of the buffer."""
        if self._gpu >= 0:
            import torch

            # Given the plane, torch would pass it a stream's 64-bit handle, which VALI takes as a C int.
            plane = self._buffer.Planes[0]
            rows = torch.from_dlpack(plane.__dlpack__()).clone()
            torch.cuda.current_stream(rows.device).synchronize()  # VALI writes on a stream of its own
            return semi_planar(rows, self._like)
        samples = self._buffer.copy().view(
            np.uint8 if self._like.format.components[0].bits == 8 else np.uint16
        )
        shapes = [(plane.height, plane.width) for plane in self._like.planes]
        parts = np.split(samples, np.cumsum([height * width for height, width in shapes])[:2])
        y, u, v = (part.reshape(shape) for part, shape in zip(parts, shapes, strict=True))
        return planes_like(self._like, y, u, v)

    def close(self) -> None:
        del self._decoder, self._buffer


def semi_planar(rows: Any, like: VideoFrame) -> Planes:
    """NV12 and its deeper forms: the luma rows, then rows of U and V in turn."""
    chroma = rows[like.height :]
    return planes_like(like, rows[: like.height], chroma[:, 0::2], chroma[:, 1::2], top_aligned=True)


open_decoder = ValiDecoder
