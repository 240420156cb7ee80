"""A decoded picture to upright uint8 RGB at its final size."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter
from PIL import Image

from prep.errors import MediaError, Reason
from prep.pixels.colour import to_rgb
from prep.pixels.geometry import Box, Placement, Size
from prep.pixels.stills import apply_placement
from prep.pixels.tonemap import HLG, PQ, tonemap
from prep.recipe import Recipe
from prep.values import Yuv
from prep.video.decode import Planes
from prep.video.footage import Footage
from prep.video.render.look import Look, look_of, notes_of

_BT2020 = 9
_MATRICES = {1: 1, 2: 6, 5: 6, 6: 6}  # BT.709 stays. Like FFmpeg, take an untagged picture for BT.601.


class Rendered(NamedTuple):
    pixels: Any  # HWC: a NumPy array, or a tensor if the picture was on a GPU; for a stored clip, maybe `Yuv`
    displayed: Size
    fell_back: str  # why PyAV decoded it, if another decoder was asked


class Renderer:
    def __init__(self, video: Footage, recipe: Recipe, place: Callable[[Size], Placement]) -> None:
        self._video, self._recipe, self._place = video, recipe, place
        self._scaler = VideoReformatter()

    def __call__(self, picture: VideoFrame | Planes) -> Rendered:
        tags = picture.like if isinstance(picture, Planes) else picture
        from_pyav = tags is picture
        fell_back = self._video.fell_back if from_pyav else ""
        look = look_of(tags, self._video.pixel_aspect)
        placement = self._place(look.size)
        transfer = tags.color_trc if self._recipe.tonemap and tags.color_trc in (PQ, HLG) else None
        if isinstance(picture, Planes) and not isinstance(picture.y, np.ndarray):
            from prep.video.render.device import render_on_device

            picture = _crop_planes(picture, look.box) if look.box else picture
            pixels = render_on_device(picture, look, placement, self._recipe.interpolation, transfer)
            return Rendered(pixels, look.size, fell_back)
        frame = _refill(picture) if isinstance(picture, Planes) else picture
        alpha = _shows_alpha(frame)
        try:
            if frame.interlaced_frame and self._recipe.deinterlace:
                # This keeps the first field and fills it in along edges. Given one frame alone, the more
                # usual yadif and bwdif would leave the combing.
                frame = _filter(frame, "estdif", "mode=frame")
            if look.box:
                left, top, right, bottom = look.box
                frame = _filter(frame, "crop", f"{right - left}:{bottom - top}:{left}:{top}:exact=1")
            if self._recipe.stores_clips and not (transfer or alpha) and _is_plain(frame, look, placement):
                scaled = self._scale(frame, placement.scaled, "yuv420p").to_ndarray()
                planes = scaled if from_pyav else scaled.copy()  # that frame is used again
                return Rendered(Yuv(planes, _MATRICES[frame.colorspace]), look.size, fell_back)
            return Rendered(self._on_host(frame, look, placement, transfer, alpha), look.size, fell_back)
        except av.FFmpegError as error:
            message = f"its {frame.width}x{frame.height} {frame.format.name} pictures cannot be made RGB"
            raise MediaError(Reason.UNSUPPORTED, f"{message}: {error.strerror}") from None

    def _on_host(
        self, frame: VideoFrame, look: Look, placement: Placement, transfer: int | None, has_alpha: bool
    ) -> Any:
        if has_alpha or placement.needs_source_crop:
            whole = Placement(look.size, look.size)
            if has_alpha:
                pixels = look.turn(self._scale(frame, look.stored(look.size), "rgba").to_ndarray())
            else:
                pixels = self._on_host(frame, look, whole, transfer, has_alpha=False)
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


def _is_plain(frame: VideoFrame, look: Look, placement: Placement) -> bool:
    """Whether scaling is all that it needs, so that a stored clip can skip the way through RGB."""
    return (
        frame.format.name in ("yuv420p", "yuv420p10le")
        and frame.colorspace in _MATRICES
        and frame.color_range != ColorRange.JPEG
        and not (look.transpose or look.flip_rows or look.flip_columns)
        and placement == Placement(placement.scaled, placement.scaled)
    )


def _shows_alpha(frame: VideoFrame) -> bool:
    if frame.format.name == "yuva420p" and notes_of(frame).separate_alpha:
        # Browsers record a canvas with an alpha stream even when it is opaque, and that is a plain video.
        return bool(_view(frame.planes[3], np.uint8).min() < 255)
    return frame.format.has_palette or any(part.is_alpha for part in frame.format.components)


def _crop_planes(picture: Planes, box: Box) -> Planes:
    left, top, right, bottom = box
    down, across = (
        round(luma / chroma) for luma, chroma in zip(picture.y.shape, picture.u.shape, strict=True)
    )
    chroma = np.s_[top // down : -(-bottom // down), left // across : -(-right // across)]
    return picture._replace(y=picture.y[top:bottom, left:right], u=picture.u[chroma], v=picture.v[chroma])


def _refill(picture: Planes) -> VideoFrame:
    """Another decoder's pixels in PyAV's frame, so that all decoders give the same RGB."""
    picture.like.make_writable()
    for plane, values in zip(picture.like.planes, picture[:3], strict=True):
        _view(plane, values.dtype)[:] = values
    return picture.like


def _filter(frame: VideoFrame, name: str, arguments: str) -> VideoFrame:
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
    graph.link_nodes(source, graph.add(name, arguments), graph.add("buffersink")).configure()
    graph.vpush(frame)
    graph.vpush(None)
    return graph.vpull()
