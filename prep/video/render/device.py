"""A picture on a GPU to upright uint8 RGB, in torch operations that also run on the CPU."""

import torch
from av import VideoFrame
from torch.nn.functional import interpolate

from prep.pixels.geometry import Placement, Size
from prep.pixels.tonemap import LEVELS, tonemap
from prep.video.decode import Planes
from prep.video.render.look import Look

# The red and blue weights of luma, by FFmpeg's number for the matrix. Like FFmpeg, assume BT.601.
_WEIGHTS = {
    1: (0.2126, 0.0722),
    4: (0.30, 0.11),
    7: (0.212, 0.087),
    9: (0.2627, 0.0593),
    10: (0.2627, 0.0593),
}
_BT601 = 0.299, 0.114
_FULL_RANGE, _BT2020 = 2, 9
_LARGEST_REDUCTION = 16


def render_on_device(
    picture: Planes, look: Look, placement: Placement, interpolation: str, transfer: int | None
) -> torch.Tensor:
    """HWC. Planes are scaled before they are mixed, since that is the smaller job."""
    luma, chroma = picture.y.float()[None], torch.stack([picture.u.float(), picture.v.float()])
    size = look.stored(look.size if placement.needs_source_crop else placement.scaled)
    planes = torch.cat([_scale(plane, size, interpolation) for plane in (luma, chroma)])
    planes = look.turn(planes.permute(1, 2, 0))
    if placement.needs_source_crop:
        left, top, right, bottom = placement.box or _source_box(placement, look.size)
        part = planes[top:bottom, left:right].permute(2, 0, 1)
        planes = _scale(part, placement.canvas, interpolation).permute(1, 2, 0)
    else:
        planes = placement.crop(planes)
    rgb = _to_rgb(planes.permute(2, 0, 1), picture.bits, picture.like).clamp(0, 1)
    if transfer is None:
        pixels = (rgb * 255).round().to(torch.uint8)
    else:
        wide = picture.like.color_primaries == _BT2020
        pixels = tonemap((rgb * (LEVELS - 1)).round().long(), transfer, wide_gamut=wide)
    return placement.pad(pixels.permute(1, 2, 0)).contiguous()


def _source_box(placement: Placement, displayed: Size) -> list[int]:
    scales = [side / scaled for side, scaled in zip(displayed, placement.scaled, strict=True)]
    return [round(edge * scale) for edge, scale in zip(placement.visible, scales * 2, strict=True)]


def _scale(planes: torch.Tensor, size: Size, interpolation: str) -> torch.Tensor:
    if planes.shape[1:] == size[::-1]:
        return planes
    # CUDA's kernel keeps its weights in shared memory, which a large reduction overflows.
    limits = [_LARGEST_REDUCTION * side for side in size[::-1]]
    if any(side > limit for side, limit in zip(planes.shape[1:], limits, strict=True)):
        planes = interpolate(planes[None], tuple(map(min, planes.shape[1:], limits)), mode="area")[0]
    return interpolate(planes[None], size[::-1], mode=interpolation, antialias=True)[0]


def _to_rgb(planes: torch.Tensor, bits: int, tags: VideoFrame) -> torch.Tensor:
    depth = tags.format.components[0].bits
    luma, blue, red = planes / 2 ** (bits - depth)
    step = 2 ** (depth - 8)
    if tags.color_range == _FULL_RANGE or tags.format.name.startswith("yuvj"):
        black, luma_range, chroma_range = 0, 2**depth - 1, 2**depth - 1
    else:
        black, luma_range, chroma_range = 16 * step, 219 * step, 224 * step
    red_weight, blue_weight = _WEIGHTS.get(tags.colorspace, _BT601)
    luma = (luma - black) / luma_range
    red = luma + (red - 128 * step) * (2 * (1 - red_weight) / chroma_range)
    blue = luma + (blue - 128 * step) * (2 * (1 - blue_weight) / chroma_range)
    green = (luma - red_weight * red - blue_weight * blue) / (1 - red_weight - blue_weight)
    return torch.stack([red, green, blue])
