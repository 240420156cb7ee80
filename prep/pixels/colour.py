"""A PIL image in any mode, depth or colour space to 8-bit sRGB."""

from functools import lru_cache
from io import BytesIO
from typing import Any

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from prep.errors import MediaError, Reason

_WHITE_IS_ZERO, _SIGNED = 0, 2  # values of TIFF's PhotometricInterpretation and SampleFormat
# The many profiles that describe sRGB differ from each other by up to this many levels.
_SRGB_TOLERANCE = 2
_NEARLY_WHITE = 240


def to_rgb(image: Image.Image, always_on_white: bool = True) -> Image.Image:
    """Colours follow the image's ICC profile, and transparency goes over white, as on a page.

    Without `always_on_white`, a drawing that would vanish there goes over black.
    """
    profile = image.info.get("icc_profile")
    image = to_8_bits(image)
    if profile and isinstance(profile, bytes):
        image = _to_srgb(image, profile)
    if image.has_transparency_data:
        drawing = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), drawing)
        if not always_on_white and np.min(image.getextrema()) >= _NEARLY_WHITE and drawing.getbbox():
            image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), drawing)
    return image if image.mode == "RGB" else image.convert("RGB")


def to_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep or signed grey samples, which Pillow's `convert` would clip."""
    tags = getattr(image, "tag_v2", {})
    signed = tags.get(Tag.SampleFormat) == (_SIGNED,)
    clear = image.info.get("transparency")
    if isinstance(clear, tuple) and max(clear) > 255:  # Pillow has narrowed the samples, but not this colour
        image = image.copy()
        image.info["transparency"] = tuple(value >> 8 for value in clear)
    if not (image.mode.startswith(("I", "F")) or signed):
        return image
    values, bits = np.asarray(image), tags.get(Tag.BitsPerSample, (16,))[0]
    if image.mode == "F":
        levels = float_levels(values)
    else:
        if bits == 32 and not (values >> 16).any():  # Pillow widens 16-bit pictures when it saves them
            bits, signed = 16, False
        levels = values >> bits - 8
        # The cast wraps around, and signed samples have black at their lowest value.
        levels = levels.astype(np.uint8) + np.uint8(128 * signed) if tags else levels.clip(0, 255)
    if tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO:
        levels = 255 - levels
    grey = Image.fromarray(levels.astype(np.uint8))
    if isinstance(clear, int):
        grey.putalpha(Image.fromarray(values != clear))
    grey.info = {key: value for key, value in image.info.items() if key != "transparency"}
    return grey


def float_levels(values: np.ndarray) -> np.ndarray:
    """uint8 from floats. White is 1, as viewers have it, unless the values are plainly out of 255."""
    top = values.max(initial=0, where=np.isfinite(values))
    if top > 512:
        message = f"its floating-point values reach {top:g}, and nothing says which value is white"
        raise MediaError(Reason.UNSUPPORTED, message)
    values = np.nan_to_num(values).clip(0, 255)
    return (values if top > 16 else values.clip(0, 1) * 255 + 0.5).astype(np.uint8)


def _to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    transform = _transform(profile, mode)
    if transform is None:
        return image
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    converted = transform.apply(image.convert("RGBA").convert(mode) if alpha else image.convert(mode))
    converted.info.clear()
    if alpha:
        converted.putalpha(alpha)
    return converted


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> Any:
    """None if the profile is sRGB. Like a viewer, we also ignore one that is broken or for another mode."""
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    # Profiles have no reliable name, so sRGB is recognised by what it does to a grid of colours.
    grid = np.mgrid[:256:17, :256:17, :256:17].astype(np.uint8).reshape(3, 1, -1).transpose(1, 2, 0)
    probe = Image.fromarray(grid).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > _SRGB_TOLERANCE else None
