"""SigLIP's vocabulary, from its `tokenizer.json` or from the `spiece.model` that transformers saves alone."""

import string
from collections.abc import Iterable

import tokenizers

from prep.text.huggingface import JsonVocabulary, refuse_dropout, whole_captions
from prep.text.merging import Skip

_DROPPED = str.maketrans("▁", " ", string.punctuation)


class SiglipJsonVocabulary(JsonVocabulary):
    """The normalizer in SigLIP's `tokenizer.json` keeps "/", "<" and ">", which the model never saw."""

    def __init__(self, files: dict[str, bytes], backend: tokenizers.Tokenizer, pad_token: str | None) -> None:
        # Dropping a control character can leave a space at an end, which SentencePiece would strip.
        steps = [backend.normalizer, tokenizers.normalizers.Strip()]
        backend.normalizer = tokenizers.normalizers.Sequence([step for step in steps if step is not None])
        super().__init__(files, backend, pad_token)

    def split(self, captions: Iterable[str]) -> list[bytes]:
        return whole_captions(map(_clean, captions))


class SiglipPieceVocabulary:
    """Raises ValueError for a model that SentencePiece cannot read."""

    def __init__(self, files: dict[str, bytes], model: bytes, pad_token: str | None) -> None:
        import sentencepiece

        self.files = files
        self._pieces = sentencepiece.SentencePieceProcessor()
        try:
            self._pieces.LoadFromSerializedProto(model)
        except (RuntimeError, IndexError):
            raise ValueError("it is damaged or not a SentencePiece model") from None
        self.size: int = self._pieces.vocab_size()
        self.prefix: list[int] = []
        self.suffix: list[int] = [self._pieces.eos_id()]
        self.pad: int = self._pieces.piece_to_id(pad_token or "</s>")
        self.unk: int = self._pieces.unk_id()

    def split(self, captions: Iterable[str]) -> list[bytes]:
        return whole_captions(map(_clean, captions))

    def encode_word(self, word: bytes, skip: Skip | None = None) -> list[int]:
        refuse_dropout(skip)
        return self._pieces.encode(word.decode())

    def decode(self, ids: list[int]) -> str:
        return self._pieces.decode([token for token in ids if token != self.unk])


def _clean(caption: str) -> str:
    """The text that SigLIP was trained on: lower case, without punctuation, with single spaces."""
    return " ".join(caption.lower().translate(_DROPPED).split())
