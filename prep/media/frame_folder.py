"""A folder of frames, read as one video."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from itertools import islice
from typing import Any, NamedTuple

from prep.errors import MediaError, Reason
from prep.media.files import open_stored
from prep.media.listing import Listing
from prep.media.locations import filesystem

FRAME_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM")
_MOST_BYTES = 2**32
_LARGEST_FRAME = 4096 * 2304  # pixels; larger pictures are taken for photos
_ORIENTATION = 0x112


class FrameFolder(NamedTuple):
    """Its location is the folder."""

    name: str  # the folder's, with a video's extension
    rate: float  # frames a second
    size: int = 0  # unknown, since that would cost a request for each frame

    def read(self, location: str) -> bytes:
        """A QuickTime file of the pictures, none of which loses anything. Equal frames give equal bytes."""
        import av

        codec, (width, height), pictures = _as_one_kind(_frames(location))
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


def folder_of_frames(listing: Listing, locate: Callable[[str], str], folders: Iterable[str]) -> str | None:
    """One of the first folders, when most of them hold the frames of a video and not separate pictures."""
    first, found = list(islice(filter(None, dict.fromkeys(folders)), 5)), []
    for folder in first:
        names = (path[len(folder) + 1 :] for path in islice(listing.starting(f"{folder}/"), 2000))
        own = sorted(
            (one for one in names if "/" not in one and one.lower().endswith(FRAME_SUFFIXES)), key=_order
        )
        if len(own) > 2 and len(set(map(_series, own))) == 1:
            middle = own[max(len(own) // 2 - 2, 0) :][:4]
            found += [folder] * _are_alike([locate(f"{folder}/{name}") for name in middle])
    return found[0] if 2 * len(found) > len(first) else None


def _are_alike(files: list[str]) -> bool:
    """Whether pictures of one size differ from the next far less than their own parts differ."""
    import numpy as np
    from PIL import Image

    sizes, small = set(), []
    try:
        for location in files:
            with open_stored(location) as file, Image.open(file, formats=_FORMATS) as image:
                sizes.add(image.size)
                if len(sizes) > 1 or image.width * image.height > _LARGEST_FRAME:
                    return False
                image.draft("L", (64, 64))
                small.append(np.asarray(image.convert("L").resize((16, 16)), float))
    except (OSError, ValueError, SyntaxError, MediaError, Image.DecompressionBombError):
        return False
    changes = np.diff(small, axis=0).std(axis=(1, 2))
    return bool(changes.any() and np.median(changes) < 0.4 * np.std(small, axis=(1, 2)).mean())


def _series(name: str) -> str:
    return re.sub(r"\d+", "#", name.rpartition(".")[0])


def _order(name: str) -> tuple[list[int], str]:
    return list(map(int, re.findall(r"\d+", name))), name


def _frames(location: str) -> dict[str, bytes]:
    """In the order of their numbers, so that `9.jpg` comes before `10.jpg`."""
    store, path = filesystem(location)
    files = {file["name"].rpartition("/")[2]: file for file in store.ls(path, detail=True)}
    names = [name for name in files if name.lower().endswith(FRAME_SUFFIXES) and not name.startswith(".")]
    if not names:
        raise MediaError(Reason.MISSING, "the folder holds no pictures")
    series = {_series(name): name for name in sorted(names, reverse=True)}
    if len(series) > 1:  # such as optical flow or a cover beside the frames
        first, second, *_ = sorted(series.values())
        raise MediaError(Reason.UNSUPPORTED, f"{first} and {second} are not numbered as one series of frames")
    if sum(files[name]["size"] for name in names) > _MOST_BYTES:
        raise MediaError(Reason.TOO_LARGE, f"its frames are over the limit of {_MOST_BYTES:,} bytes")
    names.sort(key=_order)
    return {name: store.cat_file(files[name]["name"]) for name in names}


def _as_one_kind(frames: dict[str, bytes]) -> tuple[str, tuple[int, int], Iterator[bytes]]:
    """The codec, the size and the packets. Plain JPEGs and PNGs are packets as they are."""
    from PIL import Image, ImageOps

    def opened(name: str, convert: bool) -> Any:
        try:
            image = Image.open(io.BytesIO(frames[name]), formats=_FORMATS)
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
