"""YouTokenToMe's `bpe.model`, read and applied without that package.

The file is whole numbers: the counts of characters and of rules, a (code point, id) pair per character, a
(left, right, result) triple per rule, then the ids of unk, pad, bos and eos, where -1 means none.
"""

from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise, repeat

import numpy as np

from prep.text.merging import Merges, Skip
from prep.text.tokenizer import join_captions

MODEL_FILE = "bpe.model"
WORD_START = "▁"
_UNKNOWN = 2**31  # stands for a run of unknown characters while merging
_MAX_ID = 2**24


class YttmVocabulary:
    def __init__(self, model: bytes) -> None:
        """Raises ValueError, with the cause, for a file that is not a whole and consistent model."""
        characters, rules, specials = _sections(model)
        _check(characters, rules, specials)
        self.files = {MODEL_FILE: model}
        self._characters = {chr(code): token for code, token in characters.tolist()}
        self._rules = rules
        pairs = (rules[:, 0] << 32 | rules[:, 1]).tolist()
        self._merges = Merges(dict(zip(pairs, range(len(pairs)), strict=True)), rules[:, 2].tolist())

        unk, pad, bos, eos = specials.tolist()
        names = {unk: "<UNK>", pad: "<PAD>", bos: "<BOS>", eos: "<EOS>"}
        self._specials = {token: name for token, name in names.items() if token >= 0}
        self.unk: int = unk
        self.pad: int = next(token for token in (pad, eos, unk) if token >= 0)
        self.prefix = [bos] if bos >= 0 else []
        self.suffix = [eos] if eos >= 0 else []
        self.size = int(max(characters[:, 1].max(), rules[:, 2].max(initial=0), specials.max())) + 1

    def split(self, captions: Iterable[str]) -> list[bytes]:
        return split_words(map(str.lower, captions))

    def encode_word(self, word: bytes, skip: Skip | None = None) -> list[int]:
        symbols = list(map(self._characters.get, WORD_START + word.decode(), repeat(_UNKNOWN)))
        if unknown := _UNKNOWN in symbols:
            symbols = [symbol for last, symbol in pairwise([0, *symbols]) if not last == symbol == _UNKNOWN]
        ids = self._merges.apply(symbols, skip)
        if ids[0] == 0:  # youtokentome takes a leading id 0 for an emptied slot
            del ids[0]
        return [self.unk if token == _UNKNOWN else token for token in ids] if unknown else ids

    def decode(self, ids: list[int]) -> str:
        return join_pieces(self.pieces.get(token, "") for token in ids if token not in self._specials)

    @cached_property
    def pieces(self) -> dict[int, str]:
        pieces = self._specials | {token: character for character, token in self._characters.items()}
        for left, right, result in self._rules.tolist():
            pieces[result] = pieces[left] + pieces[right]
        return pieces


def split_words(captions: Iterable[str]) -> list[bytes]:
    """youtokentome splits at ASCII white space and at its own mark, but not at a no-break space."""
    return join_captions(captions).replace(WORD_START.encode(), b" ").split()


def join_pieces(pieces: Iterable[str]) -> str:
    return "".join(pieces).replace(WORD_START, " ").removeprefix(" ")


def _sections(model: bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    try:
        numbers = np.fromiter(map(int, model.split()), np.int64)
    except (ValueError, OverflowError):
        raise ValueError("a YouTokenToMe model holds only whole numbers") from None
    if len(numbers) < 2 or numbers[:2].min() < 0:
        raise ValueError("it does not begin with its counts of characters and rules")
    characters, rules = numbers[:2].tolist()
    expected = 2 + 2 * characters + 3 * rules + 4
    if len(numbers) != expected:
        raise ValueError(f"it holds {len(numbers)} numbers where its first line promises {expected}")
    middle = 2 + 2 * characters
    return numbers[2:middle].reshape(-1, 2), numbers[middle:-4].reshape(-1, 3), numbers[-4:]


def _check(characters: np.ndarray, rules: np.ndarray, specials: np.ndarray) -> None:
    codes = characters[:, 0].tolist()
    if not all(0 <= code < 0xD800 or 0xE000 <= code < 0x110000 for code in codes):
        raise ValueError("a character is not a Unicode code point")
    if len(set(codes)) != len(codes):
        raise ValueError("a character is listed twice")
    if ord(WORD_START) not in codes:
        raise ValueError(f"it lacks the character {WORD_START} that starts a word")
    if specials[0] < 0:
        raise ValueError("it has no id for unknown characters")
    made = np.concatenate([characters[:, 1], rules[:, 2]])
    ids = np.concatenate([made, specials[specials != -1]])
    if min(ids.min(), rules.min(initial=0)) < 0 or max(ids.max(), rules.max(initial=0)) >= _MAX_ID:
        raise ValueError(f"an id is outside 0 to {_MAX_ID - 1}")
    if np.bincount(ids).max() > 1:
        raise ValueError("two tokens have one id")
    made_at = np.full(max(ids.max(), rules.max(initial=0)) + 1, len(made))
    made_at[made] = np.arange(len(made))
    if (made_at[rules[:, :2]] >= made_at[rules[:, 2:]]).any():
        raise ValueError("a rule merges a token that no earlier line defines")
