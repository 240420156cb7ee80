"""Still images, through Pillow."""

import warnings
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from prep.errors import MediaError, Reason
from prep.pixels.geometry import Placement, Size, place
from prep.recipe import Recipe

MAX_STILL_PIXELS = 2**27
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF")
# A JPEG is decoded at 1/2, 1/4 or 1/8 of its size only if that leaves the resize this much to do.
_DRAFT_MARGIN = 1.5


def is_still(head: bytes) -> bool:
    """Whether a file's first bytes are those of an image. File names are often wrong."""
    return (
        head.startswith((b"\xff\xd8\xff", b"\x89PNG", b"II*\0", b"MM\0*"))
        or (head.startswith(b"BM") and head[6:10] == bytes(4))
        or (head.startswith(b"RIFF") and head[8:12] == b"WEBP")
        or head[4:12] == b"ftypavif"
    )


def read_still(file: IO[bytes], recipe: Recipe) -> tuple[NDArray[np.uint8], Size]:
    """The fitted picture, and the displayed size of the original."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow's own size limit is below ours
            image = Image.open(file, formats=_FORMATS)
            if image.width * image.height > MAX_STILL_PIXELS:
                raise Image.DecompressionBombError
            return _decode(image, recipe)
    except Image.DecompressionBombError:
        raise MediaError(Reason.TOO_LARGE, f"the image has more than {MAX_STILL_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise MediaError(Reason.DAMAGED, "the image's header is damaged or cut short") from None
    except (OSError, SyntaxError, ValueError, RuntimeError, EOFError) as error:
        reason = Reason.TRUNCATED if "truncated" in str(error).lower() else Reason.DAMAGED
        raise MediaError(reason, f"the image does not decode: {error}") from None


def _decode(image: Image.Image, recipe: Recipe) -> tuple[NDArray[np.uint8], Size]:
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    stored = image.size
    displayed = stored[::-1] if orientation in (5, 6, 7, 8) else stored
    placement = place(displayed, recipe)
    if not placement.needs_source_crop:
        need = _DRAFT_MARGIN * max(a / b for a, b in zip(placement.scaled, displayed, strict=True))
        drafted = image.draft(None, (int(stored[0] * need) + 1, int(stored[1] * need) + 1))
        if drafted and image.size != stored:
            # The last row and column of a reduced JPEG are partly padding, so it is scaled before it turns.
            scaled = placement.scaled if displayed == stored else placement.scaled[::-1]
            image = to_rgb(image).resize(scaled, _filter(recipe.interpolation), box=drafted[1])
    ImageOps.exif_transpose(image, in_place=True)
    return apply_placement(to_rgb(image), placement, recipe.interpolation), displayed


def fit_image(image: Image.Image, recipe: Recipe) -> NDArray[np.uint8]:
    """An upright image in any mode as uint8 RGB `[S, S, 3]`."""
    return apply_placement(to_rgb(image), place(image.size, recipe), recipe.interpolation)


def apply_placement(image: Image.Image, placement: Placement, interpolation: str) -> NDArray[np.uint8]:
    if placement.box:
        image = image.crop(placement.box)
    if not placement.is_sliver:
        scaled = image.resize(placement.scaled, _filter(interpolation))
        return placement.pad(np.asarray(scaled.crop(placement.visible)))
    left, top, right, bottom = placement.visible
    x, y = image.width / placement.scaled[0], image.height / placement.scaled[1]
    box = (left * x, top * y, min(right * x, image.width), min(bottom * y, image.height))
    return placement.pad(np.asarray(image.resize((right - left, bottom - top), _filter(interpolation), box)))


def to_rgb(image: Image.Image) -> Image.Image:
    """Transparency goes over white, as on a page."""
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _filter(interpolation: str) -> Image.Resampling:
    return Image.Resampling[interpolation.upper()]
