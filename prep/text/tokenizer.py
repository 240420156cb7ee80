"""Captions to padded rows of ids, behind a cache of words."""

import hashlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from operator import index
from random import Random
from typing import Any, NamedTuple, Protocol

import numpy as np

from prep.errors import UsageError
from prep.text.merging import Skip

END = b"\xff"  # This word follows each caption. No UTF-8 text holds its byte.
CACHED_WORDS = 2**17
_LONGEST_CACHED = 64  # Words of more bytes are not cached, which bounds the cache's memory.
_CHUNK = 512  # The words of this many captions are held at once.
_END_ID = -1


class Vocabulary(Protocol):
    files: dict[str, bytes]  # what it was read from
    size: int
    prefix: list[int]  # bos
    suffix: list[int]  # eos
    pad: int

    @property
    def unk(self) -> int | None: ...

    def split(self, captions: Iterable[str]) -> list[bytes]:
        """Clean captions and cut them into words that encode independently, with `END` after each caption."""

    def encode_word(self, word: bytes, skip: Skip | None = None) -> list[int]: ...

    def decode(self, ids: list[int]) -> str: ...


class Encoded(NamedTuple):
    ids: np.ndarray  # int32 [captions, context_length]
    lengths: np.ndarray  # ids before the padding, bos and eos included
    unknown: np.ndarray  # how many of those are the unknown token
    cut: np.ndarray  # true where the caption did not fit

    def counts(self) -> dict[str, int]:
        """These captions' share of a dataset's counts."""
        return {
            "captions": len(self.ids),
            "tokens": sum(self.lengths.tolist()),
            "unknown_tokens": sum(self.unknown.tolist()),
            "cut_captions": sum(self.cut.tolist()),
        }


class _WordCache(dict[bytes, bytes]):
    """Words to their ids as packed int32, so that a batch is one `bytes.join`."""

    def __init__(self, encode_word: Callable[[bytes], list[int]]) -> None:
        self._encode_word = encode_word

    def __missing__(self, word: bytes) -> bytes:
        packed = _pack([_END_ID] if word == END else self._encode_word(word))
        if len(word) <= _LONGEST_CACHED:
            # Emptying a full cache is cheaper than tracking use: common words return within a few batches.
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
        if dropout:
            packed = [self._with_dropout(caption, dropout, seed) for caption in captions]
        else:
            chunks = (captions[first : first + _CHUNK] for first in range(0, len(captions), _CHUNK))
            packed = [b"".join(map(self._cache.__getitem__, self.vocabulary.split(c))) for c in chunks]
        if len(captions) == 1:
            return self._to_row(array("i", packed[0]).tolist()[:-1])
        return self._to_rows(np.frombuffer(b"".join(packed), np.int32))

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
        words = self.vocabulary.split([caption])[:-1]
        encoded = (self.vocabulary.encode_word(word, lambda: draw() < dropout) for word in words)
        return b"".join(map(_pack, [*encoded, [_END_ID]]))

    def _to_row(self, tokens: list[int]) -> Encoded:
        """A build mostly encodes one caption at a time, and lists do that in a fifth of NumPy's time."""
        vocabulary, length = self.vocabulary, self.context_length
        body = tokens[: length - len(vocabulary.prefix) - len(vocabulary.suffix)]
        row = vocabulary.prefix + body + vocabulary.suffix
        ids = np.array([row + [vocabulary.pad] * (length - len(row))], np.int32)
        unknown = 0 if vocabulary.unk is None else body.count(vocabulary.unk)
        return Encoded(ids, np.array([len(row)]), np.array([unknown]), np.array([len(body) < len(tokens)]))

    def _to_rows(self, tokens: np.ndarray) -> Encoded:
        """From the ids of all captions, with `_END_ID` after each."""
        vocabulary, length = self.vocabulary, self.context_length
        prefix, suffix = vocabulary.prefix, vocabulary.suffix
        ends = (tokens == _END_ID).nonzero()[0]
        starts = np.concatenate([[0], ends + 1])[:-1]
        sizes, rows = ends - starts, np.arange(len(ends))
        kept = np.minimum(sizes, length - len(prefix) - len(suffix))

        # Indices of the kept tokens: where each is read, and where it is written.
        before, counting = kept.cumsum() - kept, np.arange(kept.sum())
        body = tokens[counting + (starts - before).repeat(kept)]
        ids = np.full((len(ends), length), vocabulary.pad, np.int32)
        ids.ravel()[counting + (rows * length + len(prefix) - before).repeat(kept)] = body
        ids[:, : len(prefix)] = prefix
        for column, token in enumerate(suffix, len(prefix)):
            ids[rows, kept + column] = token

        unknown = rows[:0] if vocabulary.unk is None else rows.repeat(kept)[body == vocabulary.unk]
        lengths = kept + len(prefix) + len(suffix)
        return Encoded(ids, lengths, np.bincount(unknown, minlength=len(ends)), sizes > kept)


def join_captions(captions: Iterable[str]) -> bytes:
    """Captions as one text whose `split()` gives their words, so that a batch costs only a few calls.

    Half a surrogate pair, as left by a cut emoji, becomes "?".
    """
    return (b" %b " % END).join([*map(str.encode, captions, repeat("utf-8"), repeat("replace")), b""])


def _pack(ids: list[int]) -> bytes:
    return array("i", ids).tobytes()
