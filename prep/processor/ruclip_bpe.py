"""`RuCLIPProcessor.tokenizer`: the methods of `youtokentome.BPE`, for code that reaches into it."""

from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import groupby
from random import Random
from typing import Any

from prep.errors import UsageError
from prep.text.merging import Skip
from prep.text.yttm import YttmVocabulary, join_pieces, split_words


class BPE:
    def __init__(self, vocabulary: YttmVocabulary) -> None:
        self._vocabulary = vocabulary
        self._random = Random(0)

    def encode(
        self,
        sentences: str | Sequence[str],
        output_type: Any = None,
        bos: bool = False,
        eos: bool = False,
        reverse: bool = False,
        dropout_prob: float = 0,
    ) -> list[Any]:
        """Ids, or subwords when `output_type` is `youtokentome.OutputType.SUBWORD`."""
        if not isinstance(sentences, str):
            return [self.encode(text, output_type, bos, eos, reverse, dropout_prob) for text in sentences]
        skip: Skip | None = (lambda: self._random.random() < dropout_prob) if dropout_prob else None
        words = split_words([sentences])[:-1]
        tokens: list[Any] = [token for word in words for token in self._vocabulary.encode_word(word, skip)]
        tokens = [self.subword_to_id("<BOS>")] * bos + tokens + [self.subword_to_id("<EOS>")] * eos
        if getattr(output_type, "name", "ID") == "SUBWORD":
            runs = (run for word in words for run in groupby(word.decode(), self._ids.__contains__))
            unknown = ("".join(characters) for known, characters in runs if not known)
            tokens = [next(unknown) if t == self._vocabulary.unk else self.id_to_subword(t) for t in tokens]
        return tokens[::-1] if reverse else tokens

    def decode(self, ids: list[Any], ignore_ids: Collection[int] | None = None) -> list[str]:
        rows = [ids] if ids and isinstance(ids[0], int) else ids
        kept = ([token for token in row if token not in (ignore_ids or ())] for row in rows)
        return [join_pieces(map(self.id_to_subword, row)) for row in kept]

    def vocab_size(self) -> int:
        return len(self._vocabulary.pieces)

    def vocab(self) -> list[str]:
        return [piece for _, piece in sorted(self._vocabulary.pieces.items())]

    def subword_to_id(self, subword: str) -> int:
        return self._ids.get(subword, self._vocabulary.unk)

    def id_to_subword(self, id: int) -> str:
        if id not in self._vocabulary.pieces:
            raise UsageError(f"id {id} is outside this vocabulary of {self.vocab_size()} tokens")
        return self._vocabulary.pieces[id]

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {piece: token for token, piece in self._vocabulary.pieces.items()}
