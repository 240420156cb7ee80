"""Decoded pictures as checksums, to hold any decoder to a plain decode."""

import zlib
from functools import cache

import numpy as np

from prep.video.decode import Planes
from prep.video.index.frame_index import UntrustedIndex
from tests.references import pictures_in_order


def checksum(picture):
    """Of the decoded planes, without their padding."""
    if isinstance(picture, Planes):
        planes = [plane if isinstance(plane, np.ndarray) else plane.cpu().numpy() for plane in picture[:3]]
        unused_bits = picture.bits - picture.like.format.components[0].bits
        return [zlib.crc32(np.ascontiguousarray(plane >> unused_bits)) for plane in planes]
    width = 4 if picture.format.name == "bgra" else (picture.format.components[0].bits + 7) // 8
    rows = [np.frombuffer(p, np.uint8).reshape(p.height, -1)[:, : p.width * width] for p in picture.planes]
    return [zlib.crc32(np.ascontiguousarray(plane)) for plane in rows]


@cache
def plain_checksums(path):
    return [checksum(picture) for picture in pictures_in_order(path)]


def decode(video, wanted):
    try:
        return dict(video.frames(video.index(), wanted, checksum))
    except UntrustedIndex:
        return dict(video.frames(video.index(), wanted, checksum))
