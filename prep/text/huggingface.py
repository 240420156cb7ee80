"""Vocabularies from a Hugging Face `tokenizer.json`, read as transformers or as open_clip reads them."""

import html
import json
from collections.abc import Iterable
from functools import cached_property

import tokenizers

from prep.errors import UsageError
from prep.text.merging import Merges, Skip
from prep.text.tokenizer import END, join_captions

_CLIP_PIECES = r"'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
_WORD_END = "</w>"


class JsonVocabulary:
    """Any `tokenizer.json`. Its rules may look across spaces, so a whole caption counts as one word."""

    def __init__(self, files: dict[str, bytes], backend: tokenizers.Tokenizer, pad_token: str | None) -> None:
        self.files = files
        self._backend = backend
        probe = backend.encode("a")
        body = [at for at, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        if not body:
            raise ValueError("it gives no token for the letter 'a'")
        self.prefix: list[int] = probe.ids[: body[0]]
        self.suffix: list[int] = probe.ids[body[-1] + 1 :]
        self.size: int = backend.get_vocab_size()
        self.pad: int = (self.suffix or [0])[-1]
        if pad_token is not None:
            self.pad = backend.token_to_id(pad_token)
            if self.pad is None:
                raise ValueError(f"it lacks the padding token {pad_token!r} of tokenizer_config.json")
            if self.pad not in backend.get_added_tokens_decoder():
                # transformers makes the padding token a special one, even when it is "!".
                backend.add_special_tokens([pad_token])
        unk = backend.token_to_id(getattr(backend.model, "unk_token", None) or "<unk>")
        self.unk: int | None = None if unk in self.suffix else unk

    def split(self, captions: Iterable[str]) -> list[bytes]:
        return whole_captions(captions)

    def encode_word(self, word: bytes, skip: Skip | None = None) -> list[int]:
        refuse_dropout(skip)
        return self._backend.encode(word.decode(), add_special_tokens=False).ids

    def decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids)


class ClipVocabulary(JsonVocabulary):
    """CLIP's byte-level BPE, where no token crosses a space."""

    def split(self, captions: Iterable[str]) -> list[bytes]:
        return join_captions(captions).split()

    def encode_word(self, word: bytes, skip: Skip | None = None) -> list[int]:
        if not skip:
            return super().encode_word(word)
        pieces = self._backend.pre_tokenizer.pre_tokenize_str(
            self._backend.normalizer.normalize_str(word.decode())
        )
        return [token for piece, _ in pieces for token in self._merge(piece, skip)]

    def decode(self, ids: list[int]) -> str:
        # Padding is found by its place after eos, because open_clip's padding id is also the token "!".
        if self.suffix and self.suffix[0] in ids:
            ids = ids[: ids.index(self.suffix[0])]
        body = [token for token in ids if token not in self.prefix]
        return self._backend.decode(body, skip_special_tokens=False).replace(_WORD_END, " ").strip()

    def _merge(self, piece: str, skip: Skip | None) -> list[int]:
        if not skip:
            return [token.id for token in self._backend.model.tokenize(piece)]
        symbols = [*piece[:-1], piece[-1] + _WORD_END]
        return self._merges.apply([self._backend.token_to_id(symbol) for symbol in symbols], skip)

    @cached_property
    def _merges(self) -> Merges:
        """For dropout alone: the dropout of `tokenizers` cannot be seeded."""
        model = json.loads(self._backend.to_str())["model"]
        ids = model["vocab"]
        ranks = {ids[left] << 32 | ids[right]: rank for rank, (left, right) in enumerate(model["merges"])}
        return Merges(ranks, [ids[left + right] for left, right in model["merges"]])


class OpenClipVocabulary(ClipVocabulary):
    """The same vocabulary under OpenAI's conventions: repaired text, and padding with id 0."""

    def __init__(self, files: dict[str, bytes], backend: tokenizers.Tokenizer) -> None:
        import regex

        super().__init__(files, backend, None)
        self.pad = 0
        self._specials = {"<start_of_text>": self.prefix, "<end_of_text>": self.suffix}
        self._pattern = regex.compile("|".join([*self._specials, _CLIP_PIECES]), regex.IGNORECASE)
        self._byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)

    def split(self, captions: Iterable[str]) -> list[bytes]:
        return super().split(map(_repair, captions))

    def encode_word(self, word: bytes, skip: Skip | None = None) -> list[int]:
        ids: list[int] = []
        for piece in self._pattern.findall(word.decode()):
            ids += self._specials.get(piece) or self._merge(
                self._byte_level.pre_tokenize_str(piece)[0][0], skip
            )
        return ids


def whole_captions(captions: Iterable[str]) -> list[bytes]:
    """Each caption as one word, for a vocabulary whose rules may look across spaces."""
    return [word for caption in captions for word in (caption.encode("utf-8", "replace"), END)]


def refuse_dropout(skip: Skip | None) -> None:
    if skip:
        raise UsageError("BPE dropout needs a YouTokenToMe model or CLIP's kind of vocabulary")


def read_backend(model: bytes, *, lower_case: bool) -> tokenizers.Tokenizer:
    """Raises ValueError, with the cause, for a `tokenizer.json` that cannot be used."""
    backend = tokenizers.Tokenizer.from_buffer(model)
    backend.no_padding()
    backend.no_truncation()
    if lower_case:
        steps = [tokenizers.normalizers.Lowercase(), backend.normalizer]
        backend.normalizer = tokenizers.normalizers.Sequence([step for step in steps if step is not None])
    return backend


def choose_vocabulary(
    files: dict[str, bytes], backend: tokenizers.Tokenizer, pad_token: str | None, text_style: str
) -> JsonVocabulary:
    is_clip = getattr(backend.model, "end_of_word_suffix", None) == _WORD_END and _splits_like_clip(backend)
    if text_style == "open_clip":
        if not is_clip:
            raise ValueError("text_style 'open_clip' needs CLIP's vocabulary, and this is another kind")
        return OpenClipVocabulary(files, backend)
    return (ClipVocabulary if is_clip else JsonVocabulary)(files, backend, pad_token)


def _repair(caption: str) -> str:
    # Repair takes most of open_clip's time, and cannot change printable ASCII that has no entity.
    if not (caption.isascii() and caption.isprintable()) or "&" in caption:
        import ftfy

        caption = " ".join(html.unescape(html.unescape(ftfy.fix_text(caption))).split())
    return caption.lower()


def _splits_like_clip(backend: tokenizers.Tokenizer) -> bool:
    if backend.normalizer is None or backend.pre_tokenizer is None:
        return False
    pieces = backend.pre_tokenizer.pre_tokenize_str("it's 42 é")
    return [piece for piece, _ in pieces] == ["it", "'s", "4", "2", "Ã©"]
