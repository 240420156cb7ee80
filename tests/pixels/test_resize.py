"""The quick ways through a still give what Pillow alone gives, and run where they should."""

import random
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageFile

from prep import MediaError, Recipe
from prep.pixels import resize, stills
from prep.pixels.stills import read_still
from tests.media import paint
from tests.mutation import mangled
from tests.pixels.test_stills import RED_IS_BLUE, exif_with, saved

PAINTED = Image.fromarray(paint(5, 400, 300))


def picture(rng, width, height):
    """Flat, smooth and noisy parts, so that blocks are empty, sparse and full."""
    pixels = np.array(PAINTED.resize((width, height)), np.int16)
    noise = np.random.default_rng(rng.randrange(1000)).normal(0, rng.choice([2, 10, 70]), pixels.shape)
    pixels[height // 3 :] += noise[height // 3 :].astype(np.int16)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def jpeg_options(rng):
    return {
        "quality": rng.choice([5, 50, 85, 95, 100]),
        "subsampling": rng.randrange(3),
        "optimize": rng.random() < 0.5,
        "restart_marker_blocks": rng.choice([0, 0, 1, 7]),
    }


@pytest.fixture(autouse=True)
def room_for_noise(monkeypatch):
    monkeypatch.setattr(ImageFile, "MAXBLOCK", 1 << 20)  # Pillow writes an optimized JPEG in one piece


def outcome(file, recipe):
    try:
        pixels, size = read_still(file, recipe)
    except MediaError as error:
        return error.reason, error.message
    return pixels.tobytes(), pixels.shape, size


@pytest.fixture
def paths(monkeypatch):
    """Reads a file with Pillow alone and with every quick way, and names the quick ways that gave pixels."""

    def read(file, recipe):
        ran = set()

        def watch(module, name):
            function = getattr(module, name)

            def watched(*arguments, **options):
                if (result := function(*arguments, **options)) is not None:
                    ran.add(name)
                return result

            patch.setattr(module, name, watched)

        with monkeypatch.context() as patch:
            patch.setattr(stills, "_COMPILED", range(2**40, 0))
            patch.setattr(stills, "_decode_sound", lambda *_: None)
            expected = outcome(file, recipe)
        with monkeypatch.context() as patch:
            patch.setattr(stills, "_COMPILED", range(2**40))
            watch(resize, "scale_and_crop")
            watch(stills.simplejpeg, "decode_jpeg")
            watch(Image.core, "jpeg_decoder")
            assert outcome(file, recipe) == expected
        return ran

    return read


def test_the_resize_gives_pillows_bytes():
    rng = random.Random(0)
    for _ in range(300):
        width, height, *size = (rng.choice([rng.randint(4, 12), rng.randint(13, 300)]) for _ in range(4))
        (left, right), (top, bottom) = (sorted(rng.sample(range(side + 1), 2)) for side in size)
        extent = [side - rng.choice([0, rng.randrange(8)]) / 8 for side in (width, height)]
        image, name = picture(rng, width, height), rng.choice(["bicubic", "bilinear"])
        method = Image.Resampling[name.upper()]
        across = image.resize((size[0], height), method, (0, 0, extent[0], height))
        expected = across.resize(size, method, (0, 0, size[0], extent[1]))
        pixels = resize.scale_and_crop(np.asarray(image), size, (left, top, right, bottom), name, extent)
        assert np.array_equal(pixels, expected.crop((left, top, right, bottom)))


def test_a_pictures_size_alone_says_which_resize_it_gets(monkeypatch):
    widths, scale = [], resize.scale_and_crop
    monkeypatch.setattr(
        resize, "scale_and_crop", lambda p, *rest: widths.append(len(p[0])) or scale(p, *rest)
    )
    for size in [(320, 240), (200, 150)] * 2:
        read_still(saved(PAINTED.resize(size), "PNG"), Recipe(size=64))
    assert widths == [320, 320]


def test_any_still_and_recipe_give_what_pillow_alone_gives(paths):
    rng, seen = random.Random(0), set()
    for _ in range(250):
        kind, mode = rng.choice([("JPEG", "RGB")] * 6 + [("JPEG", "L"), ("JPEG", "CMYK"), ("PNG", "RGBA")])
        options = jpeg_options(rng) | {
            "progressive": rng.random() < 0.2,
            "exif": exif_with(rng.randint(1, 8)),
        }
        options["icc_profile"] = rng.choice([None, None, RED_IS_BLUE])
        image = picture(rng, rng.randint(90, 300), rng.randint(90, 300)).convert(mode)
        recipe = Recipe(
            size=rng.choice([8, 16, 41]),
            resize=rng.choice(["crop", "crop", "pad", "stretch", "keep"]),
            crop=rng.choice(["torchvision", "torchvision", "ruclip"]),
            interpolation=rng.choice(["bicubic", "bilinear"]),
            decoding=rng.choice(["exact", "fast"]),
        )
        ran = paths(saved(image, kind, **options), recipe)
        assert "scale_and_crop" in ran or max(image.size) > 1.5 * min(image.size)
        assert ("jpeg_decoder" in ran) == (kind == "JPEG" and (mode != "RGB" or options["progressive"]))
        seen |= ran
    assert "decode_jpeg" in seen


@pytest.mark.parametrize("size", [(2, 900), (900, 2), (1, 1), (3, 9), (15, 15), (8, 801), (17, 1800)])
@pytest.mark.parametrize("mode", ["crop", "stretch", "pad"])
def test_thin_and_minute_pictures(paths, size, mode):
    for kind in ("JPEG", "PNG"):
        paths(saved(picture(random.Random(0), *size), kind), Recipe(size=8, resize=mode))


@pytest.mark.parametrize("size", [4, 40])
def test_a_damaged_jpeg_keeps_the_outcome_that_pillow_gives_it(paths, size):
    rng, recipe, seen = random.Random(size), Recipe(size=size), []
    for _ in range(12):
        data = saved(picture(rng, 75, 60), "JPEG", **jpeg_options(rng)).getvalue()
        assert "decode_jpeg" in paths(BytesIO(data + b"what a phone appends\xff\xd9"), recipe)
        for cut in (data[:-1], data[:-2], data[:-40], data[:-40] + b"\xff\xd9"):
            assert "jpeg_decoder" in paths(BytesIO(cut), recipe)
        for end in [min(len(data), 700), len(data)] * 30:
            seen += paths(BytesIO(mangled(data[:end], rng, 3) + data[end:]), recipe)
    assert min(seen.count("decode_jpeg"), seen.count("jpeg_decoder")) > 30


def test_the_loaders_resize_gives_torchvisions_bytes():
    from torch import from_numpy
    from torchvision.transforms.v2.functional import resized_crop

    rng = random.Random(0)
    for _ in range(200):
        width, height, side = (rng.choice([rng.randint(4, 12), rng.randint(13, 300)]) for _ in range(3))
        (left, right), (top, bottom) = (sorted(rng.sample(range(one + 1), 2)) for one in (width, height))
        pixels = np.array(picture(rng, width, height))
        frame = from_numpy(pixels).permute(2, 0, 1)
        expected = resized_crop(frame, top, left, bottom - top, right - left, [side, side]).permute(1, 2, 0)
        scaled = resize.crop_and_scale(pixels, slice(top, bottom), slice(left, right), side)
        assert np.array_equal(scaled, expected)
