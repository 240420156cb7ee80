"""Media inside a zip, whole or in pieces.

`zipfile` reads the directory, once. It cannot open a member without doing so again, so a member has what it
takes to be read alone, with one request.
"""

import io
import json
import lzma
import struct
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import IO, Any, NamedTuple

from isal import isal_zlib

from prep.errors import MediaError, Reason
from prep.media.disk import temporary_file
from prep.media.pieces import Joined, read_across
from prep.media.store import Store

_ENCRYPTED = -1  # in place of a method
_HEADER = struct.Struct("<4s22xHH")
_USUAL_EXTRA = 64  # bytes in a member's own header, whose length the directory does not give
_AT_ONCE = 128
_UTF8_FLAG, _UNICODE_PATH = 0x800, (0x7075).to_bytes(2, "little")
_DAMAGE: Any = (isal_zlib.IsalError, lzma.LZMAError, zipfile.BadZipFile, EOFError, OSError)


class ZipMember(NamedTuple):
    offset: int  # of its header, in the piece that holds the header's first byte
    packed: int
    size: int
    method: int
    crc32: int
    name: str

    @staticmethod
    def endings() -> tuple[str, ...]:
        return (".zip",)

    @staticmethod
    def can_list(location: str) -> bool:
        is_named = ".zip" in location.partition("?")[0].rpartition("/")[2].lower()
        return is_named or Store(location).read_range("", 0, 2) == b"PK"

    @staticmethod
    def members(location: str) -> Iterator[tuple[str, str, "ZipMember"]]:
        joined, lacks_bytes = Joined(location), False
        with temporary_file() as entries:
            try:
                _Directory(joined, entries).close()
            except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
                if joined.failure:  # `zipfile` takes a failure to read for a file that is no zip
                    raise joined.failure from None
                if "not a zip file" in str(error):
                    cause = "the zip has no directory: it is cut short, or lacks a piece"
                    raise MediaError(Reason.TRUNCATED, cause) from None
                raise MediaError(Reason.DAMAGED, f"the zip's directory cannot be read: {error}") from None
            entries.seek(0)
            for offset, *fields in chain.from_iterable(map(json.loads, entries)):
                if 0 <= offset < joined.size:
                    piece, offset = joined.place(offset)
                    yield fields[-1], piece, ZipMember(offset, *fields)
                else:
                    lacks_bytes = True
        if lacks_bytes:
            raise MediaError(Reason.DAMAGED, "the zip has lost some of its bytes")

    @property
    def content(self) -> tuple[int, int]:
        return self.size, self.crc32

    def read(self, location: str) -> bytes:
        if self.method == _ENCRYPTED:
            raise MediaError(Reason.UNSUPPORTED, "it is encrypted: unpack the zip with its password")
        # Packing adds a few bytes for each block, so far more than that is a lie about the size.
        if self.packed > self.size + self.size // 8 + 1024:
            raise MediaError(Reason.DAMAGED, f"it is larger than the {self.size:,} bytes that the zip states")
        packed = self._packed(location)
        try:
            data = self._unpacked(packed)
        except NotImplementedError:
            cause = f"it is compressed with method {self.method}, which Python cannot read: unpack the zip"
            raise MediaError(Reason.UNSUPPORTED, cause) from None
        except _DAMAGE as error:
            raise MediaError(Reason.DAMAGED, f"it cannot be inflated: {error}") from None
        if (len(data), isal_zlib.crc32(data)) != self.content:
            raise MediaError(Reason.DAMAGED, "it does not have the size and checksum that the zip states")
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

    def _unpacked(self, packed: memoryview) -> bytes:
        if self.method == zipfile.ZIP_STORED:
            return bytes(packed)
        if self.method == zipfile.ZIP_DEFLATED:  # ISA-L is several times as fast as `zipfile`'s zlib
            return isal_zlib.decompressobj(-15).decompress(packed, self.size + 1)
        info = zipfile.ZipInfo()
        info.compress_type, info.compress_size, info.file_size = self.method, self.packed, self.size
        return zipfile.ZipExtFile(io.BytesIO(packed), "r", info).read()


class _Entries(list[zipfile.ZipInfo]):
    """Takes the place of `zipfile`'s list, which would cost most of a gigabyte for a million members."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._held = file, list[tuple[Any, ...]]()

    def append(self, info: zipfile.ZipInfo) -> None:
        if info.volume not in (0, 0xFFFF):
            raise MediaError(Reason.UNSUPPORTED, "the zip has .z01 volumes: join them with `zip -s 0`")
        method = _ENCRYPTED if info.flag_bits & 1 else info.compress_type
        fields = info.header_offset, info.compress_size, info.file_size, method, info.CRC, _name(info)
        self._held.append(fields)
        if len(self._held) == _AT_ONCE:
            self.flush()

    def flush(self) -> None:
        self._file.write(f"{json.dumps(self._held)}\n".encode())
        self._held.clear()


class _Directory(zipfile.ZipFile):
    filelist: Any = property(lambda self: self._entries, lambda *_: None)
    NameToInfo: Any = property(lambda _: {}, lambda *_: None)

    def __init__(self, joined: Joined, entries: IO[bytes]) -> None:
        self._entries = _Entries(entries)
        super().__init__(joined)
        self._entries.flush()


def _name(info: zipfile.ZipInfo) -> str:
    """Many programs write UTF-8 without the flag that says so, or put it in a field of its own."""
    name, extra = info.orig_filename, info.extra
    if info.flag_bits & _UTF8_FLAG or (name.isascii() and _UNICODE_PATH not in extra):
        return name
    written = name.encode("cp437")
    while len(extra) >= 4:  # `zipfile` reads this field from Python 3.12 on
        kind, length = struct.unpack_from("<2sH", extra)
        if kind == _UNICODE_PATH and extra[4:9] == struct.pack("<BI", 1, isal_zlib.crc32(written)):
            written = extra[9 : 4 + length] or written
        extra = extra[4 + length :]
    with suppress(UnicodeDecodeError):
        return written.decode()
    return name
