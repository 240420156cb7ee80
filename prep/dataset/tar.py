"""One sample as a run of tar members.

Headers are plain ustar with fixed owner and time, so a sample's bytes depend on its content alone and can be
copied between shards. `tarfile` reads them, but would take longer than decoding a keyframe to do so.
"""

from collections.abc import Mapping
from zlib import adler32

BLOCK = 512
_RECORD = 20 * BLOCK
_MODE_AND_OWNER = b"0000444\0" + b"0000000\0" * 2
_TIME = b"00000000000\0"
_TAIL = (b"0" + bytes(100) + b"ustar\x0000").ljust(BLOCK - 156, b"\0")
_FIXED_SUM = sum(b" " * 8 + _TAIL)


def sample_key(row: int, clip: int = 0) -> str:
    return f"{row:09d}_{clip:04d}"


def pack_sample(key: str, members: Mapping[str, bytes]) -> bytes:
    """The tar members `KEY.suffix` of one sample, in the mapping's order."""
    parts: list[bytes] = []
    for suffix, data in members.items():
        name = f"{key}.{suffix}".encode("ascii").ljust(100, b"\0")
        head = b"%s%s%011o\0%s" % (name, _MODE_AND_OWNER, len(data), _TIME)
        checksum = (adler32(head, 0) & 0xFFFF) + _FIXED_SUM  # Adler's low half is the sum of the bytes
        parts += (head, b"%06o\0 " % checksum, _TAIL, data, bytes(-len(data) % BLOCK))
    return b"".join(parts)


def split_sample(sample: bytes | memoryview) -> dict[str, memoryview]:
    """A packed sample's members by suffix, without copying them."""
    view = memoryview(sample)
    members = {}
    at = 0
    while at < len(view):
        head = bytes(view[at : at + 136])
        size = int(head[124:135], 8)
        at += BLOCK
        members[head[head.index(b".") + 1 : head.index(b"\0")].decode()] = view[at : at + size]
        at += size + -size % BLOCK
    return members


def archive_end(size: int) -> bytes:
    """What closes a tar whose members take `size` bytes."""
    return bytes(2 * BLOCK + -(size + 2 * BLOCK) % _RECORD)
