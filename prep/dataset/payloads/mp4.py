"""The whole span as a small H.264 clip, from which training draws other frames each epoch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from io import BytesIO
from itertools import pairwise
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter

from prep.dataset.payloads import Payload
from prep.dataset.sample import Sample
from prep.recipe import Recipe
from prep.values import Clip, Sound, Yuv

# The shape of a group of pictures is chosen for random access: a keyframe, then four times three B-frames
# that nothing refers to and a P-frame. Any frame then takes at most six to decode, and 2.5 on average when
# eight are drawn. `fastdecode` costs a few percent in size, and saves a fifth of the decoding.
# `force-cfr` writes the rate into the stream. Without it, FFmpeg 5 takes each frame to last no time.
X264 = {
    "preset": "superfast",
    "tune": "fastdecode",
    "x264-params": "keyint=17:scenecut=0:bframes=3:b-adapt=0:b-pyramid=none:mbtree=1:rc-lookahead=10"
    ":cpu-independent=1:force-cfr=1",
}
_CLOCK = Fraction(1, 120_000)  # whole ticks for the usual frame rates and their NTSC neighbours
_BT709 = 1
_AAC_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)
_AAC_BITS_A_CHANNEL = 48_000


class Mp4Payload(Payload):
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self.suffixes = recipe, ["mp4"]

    def encode(self, clip: Clip) -> dict[str, bytes]:
        footage, file = clip.footage or clip.pixels, BytesIO()
        matrix = footage[0].matrix if isinstance(footage[0], Yuv) else _BT709
        rate, ticks = self._timing(clip)
        with av.open(file, "w", format="mp4", container_options={"fflags": "+bitexact"}) as container:
            options = X264 | {"crf": str(self._recipe.mp4_crf)}
            if any(abs(step * _CLOCK * rate - 1) > 0.5 for step in np.diff(ticks[1:-1]).tolist()):
                # Among B-frames, readers take every frame of an uneven clip to last the average time.
                options["x264-params"] += ":bframes=0"
            video: Any = container.add_stream("libx264", rate=rate, options=options)
            codec = video.codec_context
            codec.height, codec.width = clip.pixels.shape[1:3]
            codec.time_base, codec.thread_count = _CLOCK, 1  # x264's output depends on its threads
            codec.colorspace, codec.color_range = matrix, ColorRange.MPEG
            codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
            sound = _encode_sound(container, clip.sound) if clip.sound else []
            converter, packets = VideoReformatter(), []
            for picture, start in zip(footage, ticks[:-1], strict=True):
                frame = _in_yuv(picture, matrix, converter)
                frame.pts, frame.time_base = start, _CLOCK
                packets += video.encode(frame)
            packets += video.encode()
            ends = dict(pairwise(ticks))
            for packet in packets:
                packet.duration = ends[packet.pts] - packet.pts
            container.mux(packets + sound)
        return {"mp4": file.getvalue()}

    def decode(self, sample: Sample, frames: Sequence[int] | None = None) -> np.ndarray:
        """`frames` may repeat. Only the packets that they depend on are decoded."""
        with _opened(sample) as container:
            stream = container.streams.video[0]
            packets = [packet for packet in container.demux(stream) if packet.size]
            times = sorted(packet.pts for packet in packets)
            wanted = times if frames is None else [times[frame] for frame in frames]
            decoder = av.CodecContext.create("h264", "r")
            decoder.extradata, decoder.thread_count = stream.codec_context.extradata, 1
            pictures = {}
            for packet in [*_needed(packets, set(wanted)), None]:
                for picture in decoder.decode(packet):
                    if picture.is_corrupt:
                        raise ValueError("a frame does not decode")
                    pictures[picture.pts] = picture
            converter = VideoReformatter()
            rgb = (converter.reformat(pictures[time], format="rgb24", threads=1) for time in wanted)
            return np.stack([picture.to_ndarray() for picture in rgb])

    def sound(self, sample: Sample, rate: int) -> np.ndarray | None:
        with _opened(sample) as container:
            if not container.streams.audio:
                return None
            # Only the garbage collector frees a resampler. One with threads would hang a forked worker then.
            resampler = av.AudioResampler("fltp", rate=rate, threads=1)
            decoded = [*container.decode(audio=0), None]
            parts = [part.to_ndarray() for frame in decoded for part in resampler.resample(frame)]
            return np.concatenate(parts, axis=1).mean(axis=0)

    def _timing(self, clip: Clip) -> tuple[Fraction, list[int]]:
        """The clip's rate, and the ticks at which each frame appears and the last one leaves."""
        rate = Fraction(min(self._recipe.store_fps, clip.fps) or 1).limit_denominator(1001)
        if clip.fps > self._recipe.store_fps or not clip.fps:
            return rate, [round(number / rate / _CLOCK) for number in range(len(clip.timestamps) + 1)]
        # A slower source keeps all its frames, each at its own time. The first may appear before the span.
        ticks = [0]
        for time in (*clip.timestamps[1:], clip.end):
            ticks.append(max(round((time - clip.start) / _CLOCK), ticks[-1] + 1))
        return rate, ticks


def _in_yuv(picture: Yuv | np.ndarray, matrix: int, converter: VideoReformatter) -> av.VideoFrame:
    if isinstance(picture, Yuv):
        frame = av.VideoFrame.from_numpy_buffer(picture.planes, "yuv420p")
        frame.colorspace, frame.color_range = picture.matrix, ColorRange.MPEG
        if picture.matrix == matrix:
            return frame
    else:
        frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(picture), "rgb24")
    colours = Colorspace.ITU709 if matrix == _BT709 else Colorspace.ITU601
    return converter.reformat(
        frame, format="yuv420p", dst_colorspace=colours, dst_color_range=ColorRange.MPEG, threads=1
    )


def _encode_sound(container: Any, sound: Sound) -> list[av.Packet]:
    channels = min(len(sound.samples), 2)
    rate = sound.rate if sound.rate in _AAC_RATES else _AAC_RATES[-1]
    stream = container.add_stream("aac", rate, {"aac_coder": "fast"}, layout=("mono", "stereo")[channels - 1])
    stream.bit_rate = channels * min(_AAC_BITS_A_CHANNEL, 3 * rate)
    frame = av.AudioFrame.from_ndarray(sound.samples, "fltp", stream.layout.name)
    frame.sample_rate, frame.pts = sound.rate, 0
    return [*stream.encode(frame), *stream.encode()]


def _needed(packets: list[Any], wanted: set[int]) -> list[av.Packet]:
    """The wanted packets, and before each the reference frames back to its keyframe."""
    found, inside = [], False
    for packet in reversed(packets):
        # The fifth byte is the header of the first NAL unit, which says whether anything refers to it.
        if packet.pts in wanted or (inside and (packet.is_keyframe or memoryview(packet)[4] & 0x60)):
            found.append(packet)
            inside = not packet.is_keyframe
    return found[::-1]


@contextmanager
def _opened(sample: Sample) -> Iterator[Any]:
    # The header says all that is needed, so opening need not decode a frame.
    quickly = {"container_options": {"probesize": "32"}, "options": {"skip_frame": "all"}}
    try:
        with av.open(BytesIO(sample.member("mp4")), "r", "mp4", **quickly) as container:  # type: ignore[call-overload]
            yield container
    except (av.FFmpegError, ValueError, LookupError, TypeError) as error:
        cause = "it lacks a frame" if isinstance(error, LookupError) else getattr(error, "strerror", error)
        raise sample.damaged(f"has a bad clip: {cause}") from None


open_payload = Mp4Payload
