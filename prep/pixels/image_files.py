"""Recognising image files and opening them as PIL images, also those that Pillow alone would refuse."""

import os
import re
import struct
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import IO

import numpy as np
from PIL import Image, PngImagePlugin
from PIL.ExifTags import Base as Tag

from prep.errors import MediaError, Reason
from prep.pixels.colour import float_levels

MAX_STILL_PIXELS = 2**27

# Pillow's other formats of pictures. EPS is left out because reading it runs Ghostscript.
_RARE = "JPEG2000 PPM QOI PSD DDS SGI SUN PCX TGA"
_RARE_START = re.compile(
    rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51|P[1-6f]\s|qoif|8BPS|DDS |\x01\xda[\0\1][\1\2]|\x59\xa6\x6a\x95"
    rb"|\x0a[\0\2\3\5]\x01[\1\2\4\x08]"
    rb"|(.\0[\2\3\x0a\x0b]\0{5}|\0\x01[\1\x09].{5}).{8}[\x08\x10\x18\x20]",  # TGA has no signature
    re.DOTALL,
)
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", *_RARE.split())
_PNG, _TIFF = b"\x89PNG", (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_AVIF_BRANDS, _HEIC_BRANDS = {b"avif", b"avis"}, {b"heic", b"heix", b"heim", b"heis"}
_PNG_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_TEXT_WITH_ORIENTATION = (b"XML:com.adobe.xmp", b"Raw profile type exif", b"exif")
_FLOAT = 3  # a value of TIFF's SampleFormat


def is_image(head: bytes) -> bool:
    """Whether a file's first bytes are those of an image. File names are often wrong."""
    return (
        head.startswith((b"\xff\xd8\xff", _PNG, *_TIFF))
        or (head.startswith(b"BM") and head[6:10] == bytes(4))
        or _is_webp(head)
        or bool(_brands(head) & (_AVIF_BRANDS | _HEIC_BRANDS))
        or bool(_RARE_START.match(head))
    )


def is_animation(head: bytes, file: IO[bytes]) -> bool:
    """Whether this is a WebP, PNG or AVIF with more than one frame."""
    if head.startswith(_PNG):
        for kind, _, _ in _png_chunks(file):
            if kind in (b"acTL", b"IDAT"):
                return kind == b"acTL" and int.from_bytes(file.read(4)) > 1
    flagged_webp = _is_webp(head) and head[12:16] == b"VP8X" and int.from_bytes(head[20:21]) & 2
    if flagged_webp or b"avis" in _brands(head):
        with explained():
            return getattr(open_image(file), "n_frames", 1) > 1
    return False


def _is_webp(head: bytes) -> bool:
    return head.startswith(b"RIFF") and head[8:12] == b"WEBP"


def _brands(head: bytes) -> set[bytes]:
    """The main brand of a file in MP4's family. If that only says "images", the compatible ones too."""
    if head[4:8] != b"ftyp":
        return set()
    end = min(int.from_bytes(head[:4]), len(head)) if head[8:12] in (b"mif1", b"msf1", b"miaf") else 12
    return {head[at : at + 4] for at in range(8, end, 4)}


@contextmanager
def explained() -> Iterator[None]:
    """Turn the many exceptions of the image libraries into a `MediaError`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow's own size limit is below ours
            yield
    except Image.DecompressionBombError:
        raise MediaError(Reason.TOO_LARGE, f"the image has more than {MAX_STILL_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise MediaError(Reason.DAMAGED, "the image's header is damaged or cut short") from None
    except (
        OSError, SyntaxError, ValueError, RuntimeError, EOFError, LookupError, TypeError, ArithmeticError,
        struct.error,
    ) as error:  # fmt: skip
        reason = Reason.TRUNCATED if "truncated" in str(error).lower() else Reason.DAMAGED
        raise MediaError(reason, f"the image does not decode: {str(error).strip()}") from None


def open_image(file: IO[bytes]) -> Image.Image:
    """Call it, and load the image, inside `explained`."""
    file.seek(0)
    head = file.read(128)
    file.seek(0)
    if _brands(head) & _HEIC_BRANDS:
        return _open_heic(file)
    try:
        image = Image.open(_without_text(file) if head.startswith(_PNG) else file, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        if not head.startswith(_TIFF):
            raise
        return _open_float_tiff(file)
    _check_size(*image.size)
    return image


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_STILL_PIXELS:
        raise Image.DecompressionBombError


def _open_heic(file: IO[bytes]) -> Image.Image:
    """The primary image, with its tiles joined, cropped and turned."""
    import pillow_heif

    heif = pillow_heif.open_heif(file)
    _check_size(*heif.size)
    image = heif.to_pillow()
    # The EXIF orientation only repeats the turn that the library has already made.
    image.info = {"icc_profile": image.info.get("icc_profile")}
    return image


def _open_float_tiff(file: IO[bytes]) -> Image.Image:
    """Pillow has no mode for colour in floating point, so FFmpeg decodes it."""
    import av

    file.seek(0)
    tags = Image.Exif()
    tags.load_from_fp(file)
    if not {Tag.ImageWidth, Tag.ImageLength, Tag.BitsPerSample} <= set(tags):
        raise Image.UnidentifiedImageError
    _check_size(int(tags[Tag.ImageWidth]), int(tags[Tag.ImageLength]))
    bits, kind = (np.ravel(tags.get(tag, 1))[0] for tag in (Tag.BitsPerSample, Tag.SampleFormat))
    channels = tags.get(Tag.SamplesPerPixel, 1)
    if (bits, kind) == (32, _FLOAT) and channels in (3, 4):
        file.seek(0)
        [frame] = av.CodecContext.create("tiff", "r").decode(av.Packet(file.read()))
        if frame.format.name.startswith(("rgbf32", "rgbaf32")):
            rows = np.frombuffer(bytes(frame.planes[0]), ">f4" if frame.format.is_big_endian else "<f4")
            values = rows.reshape(frame.height, -1)[:, : frame.width * channels]
            image = Image.fromarray(float_levels(values).reshape(frame.height, -1, channels))
            image.info["icc_profile"] = tags.get(Tag.InterColorProfile)
            image.getexif()[Tag.Orientation] = tags.get(Tag.Orientation, 1)
            return image
    samples = f"{channels} x {bits}-bit {'floating-point' if kind == _FLOAT else 'integer'} samples"
    raise MediaError(Reason.UNSUPPORTED, f"there is no decoder for this layout of a TIFF with {samples}")


def _png_chunks(file: IO[bytes]) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's type, start and end. The file stands at the chunk's data."""
    at = file.seek(8)
    while len(header := file.read(8)) == 8 and header[4:].isalpha():
        end = at + 12 + int.from_bytes(header[:4])
        yield header[4:], at, end
        at = file.seek(end)


def _without_text(file: IO[bytes]) -> IO[bytes]:
    """The PNG without the metadata that does not change its picture.

    Pillow refuses a whole file for one long text or one wrong checksum there, and viewers do not.
    """
    size = file.seek(0, os.SEEK_END)
    dropped = [
        (start, end)
        for kind, start, end in _png_chunks(file)
        if kind in (*_PNG_TEXT, b"eXIf") and end <= size and not _may_turn(kind, file.read(end - start - 8))
    ]
    if not dropped:
        return file
    kept, at = BytesIO(), file.seek(0)
    for start, end in [*dropped, (size, size)]:
        kept.write(file.read(start - at))
        at = file.seek(end)
    return kept


def _may_turn(kind: bytes, chunk: bytes) -> bool:
    """Whether a chunk could hold an orientation, and Pillow can read it."""
    data, checksum = chunk[:-4], chunk[-4:]
    keyword, _, text = data.partition(b"\0")
    if zlib.crc32(kind + data) != int.from_bytes(checksum):
        return False
    if kind != b"eXIf" and keyword not in _TEXT_WITH_ORIENTATION:
        return False
    if kind == b"zTXt" or (kind == b"iTXt" and text.startswith(b"\1")):
        packed = text[1:] if kind == b"zTXt" else text[2:].split(b"\0", 2)[-1]
        try:
            text = zlib.decompressobj().decompress(packed, PngImagePlugin.MAX_TEXT_CHUNK)
        except zlib.error:
            return False
        return len(text) < PngImagePlugin.MAX_TEXT_CHUNK
    return len(text) < PngImagePlugin.MAX_TEXT_MEMORY // 2
