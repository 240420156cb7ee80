"""A stand-in for NVIDIA's driver, with FFmpeg's H.264 decoder behind its calls."""

import ctypes

import av
import numpy as np

from prep.video.decode import cuvid


class Driver:
    """It parses and decodes a packet in one step. Pictures in `concealed`, by their turn, report an error."""

    def __init__(self, size):
        self.size, self.concealed, self.calls = size, set(), []
        self._surfaces, self._turns = {}, 0

    def __getattr__(self, name):
        def call(*arguments):
            self.calls.append(name)
            getattr(type(self), f"_{name}", lambda *_: None)(
                self, *(getattr(a, "_obj", a) for a in arguments)
            )
            return 0

        return call

    def _cuvidCreateDecoder(self, handle, settings):
        handle.value = 1

    def _cuvidCreateVideoParser(self, handle, settings):
        self._settings, self._codec, self._begun = settings, av.CodecContext.create("h264", "r"), False

    def _cuvidParseVideoData(self, handle, packet):
        def tell(callback, structure):
            return callback(None, ctypes.addressof(structure))

        fed, (width, height) = None, self.size
        if packet.size:
            sequence = cuvid.Sequence(4, width=width, height=height, shown=(0, 0, width, height), chroma=1)
            self._begun = self._begun or tell(self._settings.on_sequence, sequence)
            address = ctypes.c_void_p.from_buffer(packet, cuvid.Packet.data.offset)
            fed = av.Packet(ctypes.string_at(address, packet.size))
            fed.pts, self._turns = self._turns, self._turns + 1
            self._surfaces[fed.pts % cuvid.SURFACES] = fed.pts
            tell(self._settings.on_coded, cuvid.Coded(surface=fed.pts % cuvid.SURFACES))
        for frame in self._codec.decode(fed):
            self._frame = frame
            tell(self._settings.on_shown, cuvid.Shown(frame.pts % cuvid.SURFACES, progressive=1))

    def _cuvidGetDecodeStatus(self, handle, surface, status):
        status[0] = 9 if self._surfaces[surface] in self.concealed else 2

    def _cuvidMapVideoFrame64(self, handle, surface, address, pitch, settings):
        self._mapped = np.pad(self._frame.to_ndarray(format="nv12"), ((0, 0), (0, 32)))
        address.value, pitch.value = self._mapped.ctypes.data, self._mapped.shape[1]

    def _cuMemcpyDtoH_v2(self, target, source, size):
        ctypes.memmove(target, source.value, size.value)
