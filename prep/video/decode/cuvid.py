"""The calls and structures of NVIDIA's driver that `nvdec.py` uses, for 64-bit Linux."""

import ctypes
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_short, c_size_t, c_ubyte, c_uint, c_ulong, c_void_p
from functools import cache
from time import monotonic, sleep
from typing import Any

import numpy as np

from prep.video.decode import Declined

CODECS = {"h264": 4, "hevc": 8, "vp8": 9, "vp9": 10, "av1": 11}
END_OF_STREAM, END_OF_PICTURE = 1, 8
SURFACES = 24  # more than any of the codecs refers to, so that some pictures can be under way
CHROMA_420 = 1
FULL_RANGE = 8  # a bit of a sequence's `signal`

_SLEEP_WHILE_WAITING = 4  # a context spins by default, on a core that could be decoding
_DEDICATED_ENGINES = 4
_IN_PROGRESS, _FIRST_ERROR = 1, 8
_NOT_SUPPORTED = 801
_PATIENCE = 2  # seconds for one picture
_ROOM = 1920  # a session has room for this side at least, so that few files need a new one

Callback = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)


def _structure(**fields: Any) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


# fmt: off
# These three are the beginnings of CUVIDEOFORMAT, CUVIDPICPARAMS and CUVIDPARSERDISPINFO.
Sequence = _structure(
    codec=c_int, rate=c_uint * 2, progressive=c_ubyte, extra_bits=c_ubyte, extra_chroma_bits=c_ubyte,
    surfaces=c_ubyte, width=c_uint, height=c_uint, shown=c_int * 4, chroma=c_int,
    bitrate=c_uint, aspect=c_int * 2, signal=c_ubyte, primaries=c_ubyte, transfer=c_ubyte, matrix=c_ubyte,
)
Coded = _structure(macroblocks=c_int * 2, surface=c_int, is_field=c_int)
Shown = _structure(surface=c_int, progressive=c_int)
# CUVIDSOURCEDATAPACKET, CUVIDPARSERPARAMS, CUVIDDECODECREATEINFO and CUVIDRECONFIGUREDECODERINFO.
Packet = _structure(flags=c_ulong, size=c_ulong, data=c_char_p, timestamp=c_ulong)
ParserSettings = _structure(
    codec=c_int, surfaces=c_uint, unused=c_uint * 8, user=c_void_p,
    on_sequence=Callback, on_coded=Callback, on_shown=Callback, reserved=c_void_p * 8,
)
_Creation = _structure(
    width=c_ulong, height=c_ulong, surfaces=c_ulong, codec=c_int, chroma=c_int, flags=c_ulong,
    extra_bits=c_ulong, intra_only=c_ulong, max_width=c_ulong, max_height=c_ulong, unused=c_ulong,
    crop=c_short * 4, deep_output=c_int, deinterlace=c_int, out_width=c_ulong, out_height=c_ulong,
    out_surfaces=c_ulong, reserved=c_ulong * 7,
)
_Resizing = _structure(
    size=c_uint * 2, out_size=c_uint * 2, surfaces=c_uint, unused=c_uint * 12, crop=c_short * 4,
    reserved=c_uint * 13,
)
# fmt: on


@cache
def libraries() -> tuple[ctypes.CDLL, ctypes.CDLL]:
    return ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libnvcuvid.so.1")


def call(name: str, *arguments: Any, allow: int = 0) -> None:
    cuda, cuvid = libraries()
    code = getattr(cuvid if name.startswith("cuvid") else cuda, name)(*arguments)
    if code not in (0, allow):
        raise Declined(f"{name} gave CUDA error {code}")


def device(gpu: int) -> c_int:
    handle = c_int()
    call("cuInit", 0)
    call("cuDeviceGet", byref(handle), gpu)
    return handle


@cache
def _context(gpu: int, pid: int) -> c_void_p:
    """Our own, which leaves torch's settings alone. A forked process cannot use its parent's."""
    context = c_void_p()
    call("cuCtxCreate_v2", byref(context), _SLEEP_WHILE_WAITING, device(gpu))
    call("cuCtxPopCurrent_v2", None)
    return context


@contextmanager
def on_gpu(gpu: int) -> Iterator[None]:
    call("cuCtxPushCurrent_v2", _context(gpu, os.getpid()))
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", None)


class Session:
    """A hardware decoder and its surfaces. Making one takes longer than a clip, so files take turns on it."""

    def __init__(self) -> None:
        self._handle = c_void_p()
        self._size = self._room = (0, 0)
        self._extra_bits = 0

    def fit(self, sequence: Any) -> None:
        size = width, height = sequence.width, sequence.height
        if width > self._room[0] or height > self._room[1]:
            room = max(width, self._room[0], _ROOM), max(height, self._room[1], _ROOM)
            self.close()
            settings = _Creation(width, height, SURFACES, sequence.codec, CHROMA_420, _DEDICATED_ENGINES)
            settings.extra_bits, settings.deep_output = sequence.extra_bits, sequence.extra_bits > 0
            (settings.max_width, settings.max_height), settings.crop = room, (0, 0, *size)
            settings.out_width, settings.out_height, settings.out_surfaces = width, height, 1
            call("cuvidCreateDecoder", byref(self._handle), byref(settings))
            self._room, self._extra_bits = room, sequence.extra_bits
        elif size != self._size:
            call(
                "cuvidReconfigureDecoder",
                self._handle,
                byref(_Resizing(size, size, SURFACES, crop=(0, 0, *size))),
            )
        self._size = size

    def start(self, coded: int) -> None:
        """Queue the picture that the parser describes at this address."""
        call("cuvidDecodePicture", self._handle, c_void_p(coded))

    def require_whole(self, surface: int) -> None:
        """Wait for the picture, and decline it if NVDEC met an error in it."""
        status, deadline = (c_int * 48)(), monotonic() + _PATIENCE
        call("cuvidGetDecodeStatus", self._handle, surface, status, allow=_NOT_SUPPORTED)
        while status[0] == _IN_PROGRESS and monotonic() < deadline:
            sleep(0.001)
            call("cuvidGetDecodeStatus", self._handle, surface, status, allow=_NOT_SUPPORTED)
        if status[0] == _IN_PROGRESS or status[0] >= _FIRST_ERROR:
            raise Declined(f"NVDEC's status for a picture is {status[0]}")

    def download(self, surface: int) -> tuple[np.ndarray, np.ndarray]:
        """The picture's rows of luma, and its rows of U and V in turn."""
        address, pitch, progressive = c_ulong(), c_uint(), (c_int * 66)(1)
        call("cuvidMapVideoFrame64", self._handle, surface, byref(address), byref(pitch), progressive)
        try:
            height = self._size[1] + self._size[1] % 2
            rows = np.empty((height * 3 // 2, pitch.value), np.uint8)
            call("cuMemcpyDtoH_v2", c_void_p(rows.ctypes.data), address, c_size_t(rows.size))
        finally:
            call("cuvidUnmapVideoFrame64", self._handle, address)
        # NVDEC keeps deep samples in the top bits of 16.
        samples = rows.view(np.uint16) >> 8 - self._extra_bits if self._extra_bits else rows
        return samples[:height], samples[height:]

    def close(self) -> None:
        handle, self._handle, self._room = self._handle, c_void_p(), (0, 0)
        if handle:
            call("cuvidDestroyDecoder", handle)


_idle: defaultdict[tuple[int, str, int], list[Session]] = defaultdict(list)


@contextmanager
def borrowed_session(gpu: int, codec: str, bits: int) -> Iterator[Session]:
    """A session that has met trouble starts afresh, so that no file can affect the next."""
    idle = _idle[gpu, codec, bits]
    try:
        session = idle.pop()
    except IndexError:
        session = Session()
    try:
        yield session
    except Declined:
        with on_gpu(gpu):
            session.close()
        raise
    finally:
        idle.append(session)
