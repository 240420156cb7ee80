"""Captions to padded rows of ids, behind a cache of words."""

import hashlib
from array import array
from collections.abc import Callable, Sequence
from operator import index
from random import Random
from typing import Any, NamedTuple, Protocol

import numpy as np

from prep.errors import UsageError
from prep.text.merging import Skip

CACHED_WORDS = 2**17
_LONGEST_CACHED = 64  # bytes; with CACHED_WORDS it bounds the cache's memory


class Vocabulary(Protocol):
    files: dict[str, bytes]  # what it was read from
    size: int
    prefix: list[int]  # bos
    suffix: list[int]  # eos
    pad: int

    @property
    def unk(self) -> int | None: ...

    def split(self, caption: str) -> list[bytes]:
        """Clean a caption and cut it into words that encode independently of each other."""

    def encode_word(self, word: bytes, skip: Skip | None = None) -> list[int]: ...

    def decode(self, ids: list[int]) -> str: ...


class Encoded(NamedTuple):
    ids: np.ndarray  # int32 [captions, context_length]
    lengths: np.ndarray  # ids before the padding, bos and eos included
    unknown: np.ndarray  # how many of those are the unknown token
    cut: np.ndarray  # true where the caption did not fit


class _WordCache(dict[bytes, bytes]):
    """Words to their ids as packed int32, so that a caption is one `bytes.join`."""

    def __init__(self, encode_word: Callable[[bytes], list[int]]) -> None:
        self._encode_word = encode_word

    def __missing__(self, word: bytes) -> bytes:
        packed = _pack(self._encode_word(word))
        if len(word) <= _LONGEST_CACHED:
            # Common words are back within a few batches, and a hit needs no bookkeeping.
            if len(self) >= CACHED_WORDS:
                self.clear()
            self[word] = packed
        return packed


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary, context_length: int) -> None:
        self.vocabulary = vocabulary
        self.context_length = context_length
        self._cache = _WordCache(vocabulary.encode_word)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.vocabulary, self.context_length)

    @property
    def fingerprint(self) -> str:
        """A digest of the tokenizer's files, wherever they were read from."""
        digests = [hashlib.sha256(data).digest() for _, data in sorted(self.vocabulary.files.items())]
        return hashlib.sha256(b"".join(digests)).hexdigest()

    def encode(self, captions: Sequence[str], *, dropout: float = 0.0, seed: int = 0) -> Encoded:
        """Add bos and eos, cut to length keeping eos, and pad."""
        vocabulary, length = self.vocabulary, self.context_length
        if dropout:
            bodies = [self._with_dropout(caption, dropout, seed) for caption in captions]
        else:
            join, look_up = b"".join, self._cache.__getitem__
            bodies = [join(map(look_up, words)) for words in map(vocabulary.split, captions)]

        prefix, suffix = _pack(vocabulary.prefix), _pack(vocabulary.suffix)
        room = 4 * length - len(prefix) - len(suffix)
        padding = suffix + _pack([vocabulary.pad]) * length
        # A fixed-width bytes array cuts each row's padding to length.
        rows = np.array([prefix + body[:room] + padding for body in bodies], dtype=f"S{4 * length}")
        ids = rows.view(np.int32).reshape(len(bodies), length)

        sizes = np.fromiter(map(len, bodies), np.int32, len(bodies))
        lengths = (np.minimum(sizes, room) + len(prefix + suffix)) // 4
        unknown = np.zeros_like(lengths)
        if vocabulary.unk is not None:
            row, column = np.divmod(np.flatnonzero(ids == vocabulary.unk), length)
            np.add.at(unknown, row[column < lengths[row]], 1)
        return Encoded(ids, lengths, unknown, sizes > room)

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """The text of one row, without special tokens."""
        row = [index(token) for token in ids]
        for token in row:
            if not 0 <= token < self.vocabulary.size:
                raise UsageError(f"id {token} is outside this vocabulary of {self.vocabulary.size} tokens")
        return self.vocabulary.decode(row)

    def _with_dropout(self, caption: str, dropout: float, seed: int) -> bytes:
        # Seeding by the caption makes its ids independent of its batch and of the worker that encodes it.
        draw = Random(f"{seed} {caption}".encode("utf-8", "replace")).random
        words = self.vocabulary.split(caption)
        return b"".join(_pack(self.vocabulary.encode_word(word, lambda: draw() < dropout)) for word in words)


def _pack(ids: list[int]) -> bytes:
    return array("i", ids).tobytes()
