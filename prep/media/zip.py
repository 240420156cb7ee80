"""Media inside a zip, whole or in pieces.

`zipfile` holds half a kilobyte for each member, and reads the whole directory before it opens any. Here the
directory is streamed once, and a member is then read with one request.
"""

import struct
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from isal import isal_zlib

from prep.errors import MediaError, Reason
from prep.media.pieces import pieces, read_across
from prep.media.store import Store

_STORED, _DEFLATED, _ENCRYPTED = 0, 8, -1
_END = struct.Struct("<4sH6xII2x")
_END64 = struct.Struct("<4s36xQQ")
_LOCATOR64 = 20
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_HEADER = struct.Struct("<4s22xHH")
_USUAL_EXTRA = 64  # bytes in a member's own header, whose length the directory does not give
_IN_ZIP64 = 0xFFFFFFFF
_CHUNK = 4 << 20


class ZipMember(NamedTuple):
    offset: int  # of its header, in the piece that holds the header's first byte
    packed: int
    size: int
    method: int
    crc32: int
    name: str

    def read(self, location: str) -> bytes:
        if self.method == _ENCRYPTED:
            raise MediaError(Reason.UNSUPPORTED, "it is encrypted: unpack the zip with its password")
        if self.method not in (_STORED, _DEFLATED):
            cause = f"it is compressed with method {self.method}, and only deflate is read: unpack the zip"
            raise MediaError(Reason.UNSUPPORTED, cause)
        # Deflate adds a few bytes for each block, so far more than that is a lie about the size.
        if self.packed > self.size + self.size // 8 + 1024:
            raise MediaError(Reason.DAMAGED, f"it is larger than the {self.size:,} bytes that the zip states")
        packed = self._packed(location)
        try:
            data = (
                bytes(packed)
                if self.method == _STORED
                else isal_zlib.decompressobj(-15).decompress(packed, self.size + 1)
            )
        except isal_zlib.IsalError as error:  # type: ignore[misc]
            raise MediaError(Reason.DAMAGED, f"it cannot be inflated: {error}") from None
        if len(data) != self.size:
            raise MediaError(Reason.DAMAGED, f"it does not have the {self.size:,} bytes that the zip states")
        if isal_zlib.crc32(data) != self.crc32:
            raise MediaError(Reason.DAMAGED, "it does not match the zip's checksum")
        return data

    def _packed(self, location: str) -> memoryview:
        expected = _HEADER.size + len(self.name.encode()) + _USUAL_EXTRA
        data = read_across(location, self.offset, expected + self.packed)
        start = _HEADER.size
        if len(data) >= start:
            magic, *lengths = _HEADER.unpack_from(data)
            if magic != b"PK\3\4":
                raise MediaError(Reason.DAMAGED, "the zip is damaged or has changed where this member starts")
            start += sum(lengths)
        if start > expected:
            data = read_across(location, self.offset, start + self.packed)
        if len(data) < start + self.packed:
            raise MediaError(Reason.TRUNCATED, "the zip ends inside this member")
        return memoryview(data)[start : start + self.packed]


class _Joined:
    """The pieces of a zip as one run of bytes."""

    def __init__(self, first: str) -> None:
        self._pieces = list(pieces(first))
        *self._starts, self.size = accumulate(map(_size_of, self._pieces), initial=0)

    def place(self, offset: int) -> tuple[str, int]:
        at = bisect_right(self._starts, offset) - 1
        return self._pieces[at], offset - self._starts[at]

    def read(self, start: int, stop: int) -> bytes:
        return read_across(*self.place(start), stop - start) if start < stop else b""


def _size_of(location: str) -> int:
    with Store(location).open("") as file:
        return file.seek(0, 2)


def zip_members(location: str) -> Iterator[tuple[str, ZipMember]]:
    """Each member, with the piece that it starts in. Raises `MediaError` where the directory breaks off."""
    joined = _Joined(location)
    at, stop = _find_directory(joined)
    held, used = b"", 0
    while at < stop or used < len(held):
        if len(held) - used < 1 << 18 and at < stop:  # no entry is longer than that
            held, used = held[used:] + joined.read(at, min(at + _CHUNK, stop)), 0
            at += _CHUNK
        try:
            member, used = _parse_entry(held, used)
        except (struct.error, IndexError):
            raise MediaError(Reason.DAMAGED, "the zip's directory is damaged") from None
        piece, offset = joined.place(member.offset)
        yield piece, member if offset == member.offset else member._replace(offset=offset)


def _find_directory(joined: _Joined) -> tuple[int, int]:
    for length in (256, 66_000):  # the second has room for the longest comment
        first = max(joined.size - length, 0)
        tail = joined.read(first, joined.size)
        end = tail.rfind(b"PK\5\6", 0, max(len(tail) - _END.size + 4, 0))
        if end >= _END64.size + _LOCATOR64 or (end >= 0 and not first):
            break
    if end < 0:
        raise MediaError(Reason.TRUNCATED, "the zip has no directory: it is cut short, or lacks a piece")
    _, disk, size, start = _END.unpack_from(tail, end)
    if disk:
        raise MediaError(Reason.UNSUPPORTED, "the zip has .z01 volumes: join them with `zip -s 0`")
    if (end64 := end - _LOCATOR64 - _END64.size) >= 0 and tail.startswith(b"PK\6\6", end64):
        end, (_, size, start) = end64, _END64.unpack_from(tail, end64)
    if start + size != first + end:
        raise MediaError(Reason.DAMAGED, "the zip's directory is not where it says: bytes are lost or added")
    return start, start + size


def _parse_entry(data: bytes, at: int) -> tuple[ZipMember, int]:
    """The directory's entry at this offset, and the offset of the next."""
    magic, flags, method, crc, packed, size, named, extra, comment, offset = _ENTRY.unpack_from(data, at)
    if magic != b"PK\1\2":
        raise struct.error
    at += _ENTRY.size + named
    try:
        name = data[at - named : at].decode()  # many programs write UTF-8 without the flag that says so
    except UnicodeDecodeError:
        name = data[at - named : at].decode("cp437")
    if _IN_ZIP64 in (size, packed, offset):
        wide = _zip64_values(data[at : at + extra])
        size, packed, offset = (wide.pop(0) if n == _IN_ZIP64 else n for n in (size, packed, offset))
    return ZipMember(
        offset, packed, size, _ENCRYPTED if flags & 1 else method, crc, name
    ), at + extra + comment


def _zip64_values(extra: bytes) -> list[int]:
    while True:
        kind, length = struct.unpack_from("<HH", extra)
        if kind == 1:
            return list(struct.unpack_from(f"<{length // 8}Q", extra, 4))
        extra = extra[4 + length :]
