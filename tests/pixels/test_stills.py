from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageOps

from prep import Recipe
from prep.pixels.stills import read_still
from tests.media import paint, psnr
from tests.references import clip_crop

PICTURE = Image.fromarray(paint(5, 400, 300))


def saved(image, kind, **options):
    image.save(file := BytesIO(), kind, **options)
    return BytesIO(file.getvalue())


@pytest.mark.parametrize(
    ("kind", "mode"),
    [(kind, "RGB") for kind in ("JPEG", "PNG", "WEBP", "AVIF")]
    + [("JPEG", "CMYK"), ("JPEG", "L"), ("PNG", "P")],
)
def test_a_still_is_torchvisions_crop_of_pillows_picture(kind, mode):
    file = saved(PICTURE.convert(mode), kind)
    pixels, size = read_still(file, Recipe())
    assert size == (400, 300)
    assert np.array_equal(pixels, clip_crop(Image.open(file).convert("RGB")))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("size", [(400, 300), (2001, 1503)], ids=["whole", "reduced"])
def test_exif_orientation_is_applied(orientation, size):
    (exif := Image.Exif())[0x112] = orientation
    file = saved(PICTURE.resize(size), "JPEG", exif=exif, quality=95)
    (pixels, displayed), upright = read_still(file, Recipe()), ImageOps.exif_transpose(Image.open(file))
    assert displayed == upright.size
    assert psnr(pixels, clip_crop(upright)) > 42


def test_16_bits_are_scaled_and_transparency_is_white():
    deep = Image.fromarray(np.full((8, 8), 100 * 257, np.uint16))
    assert np.unique(read_still(saved(deep, "PNG"), Recipe())[0]).tolist() == [100]
    clear = Image.new("RGBA", (8, 8), (255, 0, 0, 51))
    assert read_still(saved(clear, "PNG"), Recipe())[0][0, 0].tolist() == [255, 204, 204]
