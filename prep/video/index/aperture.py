"""The part of each picture that the container says to show. PyAV does not pass this on."""

import struct
from collections.abc import Iterator
from fractions import Fraction
from math import floor
from typing import IO, NamedTuple

from av.stream import Disposition
from av.video.stream import VideoStream

from prep.pixels.geometry import Box, Size
from prep.video.index import matroska
from prep.video.index.scan import is_mp4

Extent = tuple[int, int]  # where the content of an MP4 box starts and ends in the file

_VISUAL_ENTRY_BYTES = 78  # the fixed fields of a sample description, which its boxes follow
_WIDTH, _HEIGHT = 0xB0, 0xBA
_CROPS = 0x54CC, 0x54BB, 0x54DD, 0x54AA  # left, top, right, bottom


class Aperture(NamedTuple):
    stored: Size  # it applies only to pictures of this size
    box: Box
    pixel_aspect: Fraction | None = None  # set where FFmpeg's own, which ignores the aperture, is wrong


def read_aperture(file: IO[bytes], stream: VideoStream) -> Aperture | None:
    """MP4's clean aperture, or Matroska's pixel crop. As in players, one that makes no sense is ignored."""
    try:
        if is_mp4(stream):
            aperture = _of_mp4(file, stream.id)
        elif stream.container.format.name.startswith("matroska"):
            videos = stream.container.streams.video
            tracks = [video for video in videos if Disposition.attached_pic not in video.disposition]
            aperture = _of_matroska(file, tracks.index(stream))
        else:
            return None
    except (struct.error, LookupError, ValueError, ZeroDivisionError):
        return None
    if aperture is None or aperture.box == (0, 0, *aperture.stored):
        return None
    (width, height), (left, top, right, bottom), _ = aperture
    return aperture if 0 <= left < right <= width and 0 <= top < bottom <= height else None


def _of_mp4(file: IO[bytes], track_id: int) -> Aperture | None:
    for kind, track in _boxes(file, _find(file, (0, 2**63), b"moov")):
        if kind == b"trak":
            header = _read(file, _find(file, track, b"tkhd"))
            if struct.unpack_from(">I", header, 20 if header[0] else 12) == (track_id,):
                start, end = _find(file, track, b"mdia", b"minf", b"stbl", b"stsd")
                entries = (_of_entry(file, entry, header) for _, entry in _boxes(file, (start + 8, end)))
                return next(entries, None)
    return None


def _of_entry(file: IO[bytes], entry: Extent, track_header: bytes) -> Aperture | None:
    boxes = dict(_boxes(file, (entry[0] + _VISUAL_ENTRY_BYTES, entry[1])))
    if b"clap" not in boxes:
        return None
    stored = struct.unpack_from(">HH", _read(file, entry), 24)
    fields = struct.unpack_from(">IIIIiIiI", _read(file, boxes[b"clap"]))
    width, height, x, y = map(Fraction, fields[::2], fields[1::2])
    # The offsets are those of the aperture's centre from the picture's centre.
    left, top = (stored[0] - width) / 2 + x, (stored[1] - height) / 2 + y
    box = floor(left), floor(top), floor(left + width), floor(top + height)
    # Without a `pasp` box, FFmpeg takes a track of the aperture's size for a stretched whole picture.
    shown = struct.unpack_from(">H2xH2x", track_header, len(track_header) - 8)
    return Aperture(stored, box, Fraction(1) if b"pasp" not in boxes and shown == (width, height) else None)


def _boxes(file: IO[bytes], extent: Extent) -> Iterator[tuple[bytes, Extent]]:
    at, end = extent
    while at + 8 <= end:
        file.seek(at)
        header = file.read(16)
        (size, kind), start = struct.unpack_from(">I4s", header), at + 8
        if size == 1:
            size, start = int.from_bytes(header[8:]), at + 16
        stop = at + size if size else end
        if not start <= stop <= min(end, 2**63 if size == 0 else 2**40):
            return
        yield kind, (start, stop)
        at = stop


def _find(file: IO[bytes], extent: Extent, *path: bytes) -> Extent:
    for name in path:
        extent = next((inner for kind, inner in _boxes(file, extent) if kind == name), (0, 0))
    return extent


def _read(file: IO[bytes], extent: Extent) -> bytes:
    """The start of a box, which holds all the fields that are needed here."""
    file.seek(extent[0])
    return file.read(min(extent[1] - extent[0], 128))


def _of_matroska(file: IO[bytes], number: int) -> Aperture:
    elements = matroska.children(matroska.tracks(file))
    tracks = [dict(matroska.children(track)) for kind, track in elements if kind == matroska.TRACK]
    video = [track[matroska.VIDEO] for track in tracks if matroska.VIDEO in track][number]
    fields = {kind: int.from_bytes(value) for kind, value in matroska.children(video)}
    width, height = fields[_WIDTH], fields[_HEIGHT]
    left, top, right, bottom = (fields.get(side, 0) for side in _CROPS)
    return Aperture((width, height), (left, top, width - right, height - bottom))
