import random
import struct
import subprocess
import sys
import zlib
from io import BytesIO

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin
from torchvision.transforms import v2

from prep import MediaError, Recipe
from prep.pixels.stills import fit_image, read_still
from prep.values import Span
from prep.video.extract import extract_clips
from tests.media import mutated, paint, psnr
from tests.references import clip_crop

SMALL = Image.fromarray(paint(5, 96, 64))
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


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("size", [(207, 101), (101, 207), (37, 33), (33, 32), (47, 32), (20, 13)])
def test_cropping_between_the_two_passes_gives_the_bytes_of_scaling_it_all(orientation, size):
    (exif := Image.Exif())[0x112] = orientation
    noise = np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    image = Image.open(file := saved(Image.fromarray(noise), "JPEG", exif=exif))
    if min(size) > 100:
        _, box = image.draft(None, (size[0] // 2, size[1] // 2))
        image = image.resize([32 * side // min(size) for side in size], Image.Resampling.BICUBIC, box)
    expected = v2.CenterCrop(32)(v2.Resize(32, Image.Resampling.BICUBIC)(ImageOps.exif_transpose(image)))
    assert np.array_equal(read_still(file, Recipe(size=32))[0], expected)


def test_fast_decoding_reduces_a_jpeg_as_far_as_its_size_allows():
    image = Image.open(file := saved(PICTURE.resize((640, 480)), "JPEG"))
    assert np.array_equal(read_still(file, Recipe())[0], clip_crop(image))
    (image := Image.open(file)).draft(None, (320, 240))
    assert np.array_equal(read_still(file, Recipe(decoding="fast"))[0], clip_crop(image))


def test_16_bits_are_scaled_and_transparency_is_white():
    deep = Image.fromarray(np.full((8, 8), 100 * 257, np.uint16))
    assert np.unique(read_still(saved(deep, "PNG"), Recipe())[0]).tolist() == [100]
    clear = Image.new("RGBA", (8, 8), (255, 0, 0, 51))
    assert read_still(saved(clear, "PNG"), Recipe())[0][0, 0].tolist() == [255, 204, 204]


def test_a_white_drawing_goes_over_black_but_a_released_sample_mends_as_it_was():
    (icon := Image.new("RGBA", (32, 32))).paste((255, 255, 255, 255), (0, 0, 16, 32))
    file = saved(icon, "PNG")
    assert shown(file)[0, [0, 31], 0].tolist() == [255, 0]
    [(_, old)] = extract_clips(file.getvalue(), [Span(from_first_picture=True)], Recipe(size=32, frames=1))
    assert old.pixels.min() == stored(saved(Image.new("RGBA", (32, 32)), "PNG")).min() == 255


def stored(file):
    """The picture that a build stores, or its error."""
    [(_, clip)] = extract_clips(file.getvalue(), [Span()], Recipe(size=32, frames=1))
    return clip if isinstance(clip, MediaError) else clip.pixels[0]


def shown(file):
    """The same, after checking that an image which the caller opened gives it too."""
    pixels = stored(file)
    assert np.array_equal(fit_image(Image.open(BytesIO(file.getvalue())), Recipe(size=32)), pixels)
    return pixels


def exif_with(orientation):
    (exif := Image.Exif())[0x112] = orientation
    return exif


def turned(orientation):
    return clip_crop(
        ImageOps.exif_transpose(Image.open(saved(SMALL, "PNG", exif=exif_with(orientation)))), 32
    )


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("kind", "options"),
    [("TIFF", {}), ("TIFF", {"compression": "tiff_lzw"}), ("PNG", {}), ("WEBP", {"lossless": True})],
)
def test_other_formats_are_turned_once(kind, options, orientation):
    file = saved(SMALL, kind, exif=exif_with(orientation), **options)
    assert np.array_equal(shown(file), turned(orientation))
    assert read_still(file, Recipe())[1] == ((64, 96) if orientation > 4 else (96, 64))


@pytest.mark.parametrize(("orientation", "tile"), [(1, 64), (6, 64), (2, 0), (7, 0)])
def test_heic_is_joined_from_its_tiles_and_turned_once(orientation, tile):
    options = {"quality": 95, "tile_size": tile, "enc_params": {"preset": "ultrafast"}}
    large = SMALL.resize((192, 128))
    pillow_heif.from_pillow(large).save(file := BytesIO(), exif=exif_with(orientation).tobytes(), **options)
    assert (b"grid" in file.getvalue()) == bool(tile)
    assert psnr(stored(file), turned(orientation)) > 30


def test_the_heic_library_is_loaded_only_for_heic():
    script = "import sys, prep.video.extract; sys.exit('pillow_heif' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_faulty_exif_costs_nothing(kind):
    clean = saved(SMALL, kind)
    assert np.array_equal(shown(saved(SMALL, kind, exif=b"Exif\0\0not a TIFF header")), stored(clean))
    # The orientation is sound, but the resolution is text, so Pillow could not write this EXIF again.
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x112, 3, 1, 3, 0x11A, 2, 4, b"abc\0", 0)
    expected = clip_crop(Image.open(clean).rotate(180), 32)
    assert np.array_equal(shown(saved(SMALL, kind, exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)), expected)


@pytest.mark.parametrize("before", [b"IDAT", b"IEND"])
@pytest.mark.parametrize(
    ("kind", "start", "checksum_error"),
    [(b"zTXt", b"workflow\0\0", 0), (b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0", 0), (b"tEXt", b"note\0", 1)],
)
def test_long_or_damaged_png_text_costs_nothing(kind, start, checksum_error, before):
    (text := PngImagePlugin.PngInfo()).add_text(
        "Raw profile type exif", "\nexif\n0\n" + exif_with(6).tobytes().hex()
    )
    data, body = saved(SMALL, "PNG", pnginfo=text).getvalue(), kind + start + zlib.compress(b"x" * 3_000_000)
    chunk = (len(body) - 4).to_bytes(4) + body + (zlib.crc32(body) ^ checksum_error).to_bytes(4)
    at = data.index(before) - 4
    assert np.array_equal(stored(BytesIO(data[:at] + chunk + data[at:])), turned(6))


def tiff(values, photometric=1, orientation=1):
    """An uncompressed TIFF of any sample type, which Pillow could not write."""
    height, width, channels = np.atleast_3d(values).shape
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 1, 262: photometric, 273: 8}
    tags |= {274: orientation, 277: channels, 278: height, 279: values.nbytes}
    tags[339] = " uif".index(values.dtype.kind)
    table = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    start = b"II*\0" + struct.pack("<I", 8 + values.nbytes)
    return BytesIO(start + values.tobytes() + struct.pack("<H", len(tags)) + table + bytes(4))


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        ("f4", 0, 1), ("f4", 0, 255), ("f4", 1, 0), ("u2", 0, 65535), ("u2", 65535, 0), ("i1", -128, 127),
        ("i2", -32768, 32767), ("u4", 0, 2**32 - 1), ("i4", -(2**31), 2**31 - 1), ("i4", 0, 65535),
    ],
)  # fmt: skip
def test_grey_tiff_of_any_sample_type_runs_from_black_to_white(dtype, black, white):
    grey = SMALL.convert("L")
    values = (black + np.asarray(grey) / 255 * (white - black)).astype(dtype)
    file = tiff(values, photometric=int(white > black), orientation=3)
    assert psnr(shown(file), clip_crop(grey.rotate(180).convert("RGB"), 32)) > 48


def test_float_tiff_in_colour_with_highlights_and_gaps():
    values = np.asarray(SMALL, "f4") / 255
    values[0, 0] = np.nan, np.inf, 3
    assert np.array_equal(stored(tiff(values, photometric=2, orientation=6)), turned(6))


@pytest.mark.parametrize(
    ("values", "words"),
    [(np.full((4, 4), 8848, "f4"), "reach 8848"), (np.ones((4, 4, 3), "f2"), "16-bit floating-point")],
)
def test_a_tiff_that_cannot_be_shown_says_why(values, words):
    error = stored(tiff(values, photometric=values.ndim - 1))
    assert (error.reason, words in error.message) == ("unsupported", True)


def icc(space, connection, kind, tags):
    header = struct.pack(">4x4sI4s4s4s12x4s28x", b"none", 0x02100000, kind, space, connection, b"acsp")
    header += struct.pack(">3i", 63190, 65536, 54061).ljust(60, b"\0")
    table, body = len(tags).to_bytes(4), b""
    for name, data in tags.items():
        table += name + struct.pack(">II", 132 + 12 * len(tags) + len(body), len(data))
        body += data
    return (len(header + table + body)).to_bytes(4) + header[4:] + table + body


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RED_IS_BLUE = SRGB.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
def test_colours_follow_the_profile_and_srgb_or_a_broken_one_changes_no_byte(kind):
    plain = stored(saved(SMALL, kind))
    assert psnr(shown(saved(SMALL, kind, icc_profile=RED_IS_BLUE)), plain[..., ::-1]) > 45
    for profile in (SRGB, SRGB[:200]):
        assert np.array_equal(shown(saved(SMALL, kind, icc_profile=profile)), plain)


def test_a_profile_applies_once_to_reduced_turned_transparent_and_heic_pictures():
    large = saved(PICTURE, "JPEG", icc_profile=RED_IS_BLUE, exif=exif_with(3))
    assert psnr(stored(large), clip_crop(PICTURE.rotate(180), 32)[..., ::-1]) > 35
    for mode in ("RGBA", "P"):
        clear = Image.new("RGBA", (8, 8), (255, 0, 0, 51)).convert(mode)
        assert shown(saved(clear, "PNG", icc_profile=RED_IS_BLUE))[0, 0].tolist() == [204, 204, 255]
    pillow_heif.from_pillow(SMALL).save(file := BytesIO(), icc_profile=RED_IS_BLUE, quality=95)
    assert psnr(stored(file), turned(1)[..., ::-1]) > 30


def test_grey_and_cmyk_profiles():
    linear = icc(b"GRAY", b"XYZ ", b"mntr", {b"kTRC": b"curv" + bytes(8)})
    for half in (Image.new("L", (8, 8), 128), Image.new("I;16", (8, 8), 128 * 257)):
        assert shown(saved(half, "PNG", icc_profile=linear))[0, 0].tolist() == [188] * 3
    # On this press, cyan ink prints a neutral grey of L* 50, which is 119 in sRGB.
    corners = b"".join(bytes([0 if n & 1 else 128 if n & 8 else 255, 128, 128]) for n in range(16))
    ramp, identity = bytes(range(256)), struct.pack(">9i", *np.eye(3, dtype=int).ravel() << 16)
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramp * 4 + corners + ramp * 3
    press = icc(b"CMYK", b"Lab ", b"prtr", {b"A2B0": table})
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    assert np.abs(shown(saved(cyan, "JPEG", icc_profile=press)).astype(int) - 119).max() <= 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIC", "float"])
def test_a_mutated_image_gives_a_picture_or_a_named_rejection(kind):
    if kind == "HEIC":
        pillow_heif.from_pillow(SMALL).save(file := BytesIO())
    elif kind == "float":
        file = tiff(np.ones((2, 2, 3), "f4"), photometric=2)
    else:
        file = saved(SMALL.resize((12, 8)), kind, exif=exif_with(6), icc_profile=RED_IS_BLUE)
    rng, data = random.Random(kind), file.getvalue()
    results = [stored(BytesIO(mutated(data, rng, end=min(len(data), 900)))) for _ in range(60)]
    assert {type(result) for result in results} == {MediaError, np.ndarray}


@pytest.mark.parametrize(("channels", "colour_type"), [(1, 0), (3, 2)])
def test_the_transparent_colour_of_a_16_bit_png_is_white(channels, colour_type):
    values = np.full((32, 32, channels), 0xE8E8, ">u2")
    values[16:] = 0x03E8
    chunks = {
        b"IHDR": struct.pack(">2I5B", 32, 32, 16, colour_type, 0, 0, 0),
        b"tRNS": values[-1, 0].tobytes(),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.tobytes() for row in values)),
        b"IEND": b"",
    }
    file = b"\x89PNG\r\n\x1a\n"
    for kind, data in chunks.items():
        file += len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)
    assert shown(BytesIO(file))[[0, -1], 0].tolist() == [[0xE8] * 3, [255] * 3]
