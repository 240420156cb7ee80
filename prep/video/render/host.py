"""A decoded picture to upright uint8 RGB at its final size."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np
from av import VideoFrame
from av.video.reformatter import Interpolation, VideoReformatter

from prep.errors import MediaError, Reason
from prep.pixels.geometry import Placement, Size
from prep.pixels.tonemap import HLG, PQ, tonemap
from prep.recipe import Recipe
from prep.video.decode import Planes
from prep.video.render.look import Look, look_of
from prep.video.video import OpenVideo

_BT2020 = 9


class Rendered(NamedTuple):
    pixels: Any  # HWC: a NumPy array, or a tensor if the picture was on a GPU
    displayed: Size


class Renderer:
    def __init__(self, video: OpenVideo, recipe: Recipe, place: Callable[[Size], Placement]) -> None:
        self._video, self._recipe, self._place = video, recipe, place
        self._scaler = VideoReformatter()

    def __call__(self, picture: VideoFrame | Planes) -> Rendered:
        tags = picture.like if isinstance(picture, Planes) else picture
        look = look_of(tags, self._video.pixel_aspect)
        placement = self._place(look.size)
        transfer = tags.color_trc if self._recipe.tonemap and tags.color_trc in (PQ, HLG) else None
        if isinstance(picture, Planes) and not isinstance(picture.y, np.ndarray):
            from prep.video.render.device import render_on_device

            pixels = render_on_device(picture, look, placement, self._recipe.interpolation, transfer)
            return Rendered(pixels, look.size)
        frame = _refill(picture) if isinstance(picture, Planes) else picture
        try:
            if frame.interlaced_frame and self._recipe.deinterlace:
                frame = _deinterlace(frame)
            return Rendered(self._on_host(frame, look, placement, transfer), look.size)
        except av.FFmpegError as error:
            message = f"its {frame.width}x{frame.height} {frame.format.name} pictures cannot be made RGB"
            raise MediaError(Reason.UNSUPPORTED, f"{message}: {error.strerror}") from None

    def _on_host(self, frame: VideoFrame, look: Look, placement: Placement, transfer: int | None) -> Any:
        has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
        if has_alpha or placement.needs_source_crop:
            from PIL import Image

            from prep.pixels.stills import apply_placement, to_rgb

            whole = Placement(look.size, look.size)
            if has_alpha:
                pixels = look.turn(self._scale(frame, look.stored(look.size), "rgba").to_ndarray())
            else:
                pixels = self._on_host(frame, look, whole, transfer)
            return apply_placement(to_rgb(Image.fromarray(pixels)), placement, self._recipe.interpolation)

        size = look.stored(placement.scaled)
        if transfer is None and size == (frame.width, frame.height):
            return placement.pad(placement.crop(look.turn(self._scale(frame, size, "rgb24").to_ndarray())))
        # swscale has vector code for planar RGB but not for packed RGB with full chroma: this is 3x as fast.
        scaled = self._scale(frame, size, "gbrp" if transfer is None else "gbrp12le")
        dtype = np.uint8 if transfer is None else np.uint16
        green, blue, red = (placement.crop(look.turn(_view(plane, dtype))) for plane in scaled.planes)
        if transfer is not None:
            wide = frame.color_primaries == _BT2020
            red, green, blue = tonemap(np.stack([red, green, blue]), transfer, wide_gamut=wide)
        return placement.pad(np.stack([red, green, blue], axis=-1))

    def _scale(self, frame: VideoFrame, size: Size, pixel_format: str) -> VideoFrame:
        method = Interpolation[self._recipe.interpolation.upper()]
        return self._scaler.reformat(frame, *size, pixel_format, interpolation=method, threads=1)


def _view(plane: Any, dtype: Any) -> np.ndarray:
    return np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : plane.width]


def _refill(picture: Planes) -> VideoFrame:
    """Another decoder's pixels in PyAV's frame, so that all decoders give the same RGB."""
    picture.like.make_writable()
    for plane, values in zip(picture.like.planes, picture[:3], strict=True):
        _view(plane, values.dtype)[:] = values
    return picture.like


def _deinterlace(frame: VideoFrame) -> VideoFrame:
    """The first field, filled in along edges. yadif and bwdif weave when given one frame alone."""
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add(
        "buffer",
        video_size=f"{frame.width}x{frame.height}",
        pix_fmt=frame.format.name,
        time_base=str(Fraction(1, 25)),
        colorspace=str(frame.colorspace),
        range=str(frame.color_range),
    )
    graph.link_nodes(source, graph.add("estdif", "mode=frame"), graph.add("buffersink")).configure()
    graph.vpush(frame)
    graph.vpush(None)
    return graph.vpull()
