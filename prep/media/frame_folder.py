"""A folder of frames, read as one video."""

import io
import json
import re
from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

from prep.errors import MediaError, Reason
from prep.media.locations import filesystem
from prep.media.tar import TarMember
from prep.media.zip import ZipMember

FRAME_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM")
_MOST_BYTES = 2**32
_ORIENTATION = 0x112


class FrameFolder(NamedTuple):
    """Its location is the folder, or else the archive that holds its first frame."""

    name: str  # the folder's, with a video's extension
    rate: float  # frames a second
    size: int = 0  # unknown, since that would cost a request for each frame
    packed: str = ""  # in an archive: JSON of each frame's name, any other archive, and its member there

    def read(self, location: str, spool: Any = None) -> bytes:
        """A QuickTime file of the pictures, none of which loses anything. Equal frames give equal bytes."""
        import av

        codec, (width, height), pictures = _as_one_kind(_frames(location, self.packed, spool))
        rate, file = Fraction(self.rate).limit_denominator(1001), io.BytesIO()
        with av.open(file, "w", format="mov", options={"fflags": "bitexact"}) as container:
            stream: Any = container.add_stream(codec, rate)
            stream.width, stream.height = width, height
            stream.pix_fmt = "rgb24" if codec == "png" else "yuvj420p"
            for number, picture in enumerate(pictures):
                packet = av.Packet(picture)
                packet.stream, packet.time_base, packet.is_keyframe = stream, 1 / rate, True
                packet.pts, packet.dts, packet.duration = number, number, 1
                container.mux(packet)
        return file.getvalue()


def series_of(name: str) -> str:
    return re.sub(r"\d+", "#", name.rpartition(".")[0])


def numbers_in(name: str) -> tuple[list[int], str]:
    return list(map(int, re.findall(r"\d+", name))), name


def _frames(location: str, packed: str, spool: Any) -> dict[str, bytes]:
    """In the order of their numbers, so that `9.jpg` comes before `10.jpg`."""
    files: dict[str, Any] = {}  # each frame's size, and how to read it
    for name, (other, (kind, *fields)) in json.loads(packed or "{}").items():
        if kind == "spool":
            files[name] = fields[1], partial(spool.read, fields[1], fields[0])
        else:
            member = TarMember(*fields) if kind == "tar" else ZipMember(*fields)
            files[name] = member.size, partial(member.read, other or location)
    if not packed:
        store, path = filesystem(location)
        for file in store.ls(path, detail=True):
            files[file["name"].rpartition("/")[2]] = file["size"], partial(store.cat_file, file["name"])
    names = [name for name in files if name.lower().endswith(FRAME_SUFFIXES) and not name.startswith(".")]
    if not names:
        raise MediaError(Reason.MISSING, "the folder holds no pictures")
    series = {series_of(name): name for name in sorted(names, reverse=True)}
    if len(series) > 1:  # such as optical flow or a cover beside the frames
        first, second, *_ = sorted(series.values())
        raise MediaError(Reason.UNSUPPORTED, f"{first} and {second} are not numbered as one series of frames")
    if sum(files[name][0] for name in names) > _MOST_BYTES:
        raise MediaError(Reason.TOO_LARGE, f"its frames are over the limit of {_MOST_BYTES:,} bytes")
    names.sort(key=numbers_in)
    return {name: files[name][1]() for name in names}


def _as_one_kind(frames: dict[str, bytes]) -> tuple[str, tuple[int, int], Iterator[bytes]]:
    """The codec, the size and the packets. Plain JPEGs and PNGs are packets as they are."""
    from PIL import Image, ImageOps

    def opened(name: str, convert: bool) -> Any:
        try:
            image = Image.open(io.BytesIO(frames[name]), formats=FORMATS)
            if not convert:
                is_turned = "exif" in image.info and image.getexif().get(_ORIENTATION, 1) != 1
                return image.size, image.format, image.mode, is_turned
            ImageOps.exif_transpose(image).convert("RGB").save(file := io.BytesIO(), "PNG", compress_level=1)
            return file.getvalue()
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            raise MediaError(Reason.DAMAGED, f"its frame {name} does not decode") from None

    kinds = {opened(name, False): name for name in frames}
    if len(sizes := {size: name for (size, *_), name in kinds.items()}) > 1:
        first, second, *_ = sizes.values()
        raise MediaError(Reason.UNSUPPORTED, f"its frames {first} and {second} differ in size")
    size, kind, mode, is_turned = next(iter(kinds))
    if len(kinds) == 1 and kind in ("JPEG", "PNG") and mode in ("RGB", "L") and not is_turned:
        return "png" if kind == "PNG" else "mjpeg", size, iter(frames.values())
    pictures = [opened(name, True) for name in frames]
    return "png", Image.open(io.BytesIO(pictures[0])).size, iter(pictures)
