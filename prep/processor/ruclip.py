"""A stand-in for the `ruclip` package's processor, with the same ids and pixels."""

from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import groupby
from os import PathLike, fspath
from random import Random
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from prep.errors import UsageError
from prep.pixels.geometry import place
from prep.pixels.normalize import Normalize
from prep.pixels.stills import apply_placement
from prep.processor.batches import list_texts
from prep.processor.processor import Inputs
from prep.recipe import CLIP_MEAN, CLIP_STD, Recipe
from prep.text.folder import find_folder
from prep.text.merging import Skip
from prep.text.pretrained import load_yttm
from prep.text.settings import read_settings
from prep.text.tokenizer import Tokenizer
from prep.text.yttm import MODEL_FILE, YttmVocabulary, join_pieces, split_words


class _ImageTransform:
    """ruCLIP's random crop is square and as large as the image, so it always falls back to the centre."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._normalize = Normalize(recipe.mean, recipe.std)

    def __call__(self, image: Image.Image) -> torch.Tensor:
        # ruCLIP drops an alpha channel, whereas `fit_image` would put the image over white.
        rgb = image if image.mode == "RGB" else image.convert("RGB")
        return self._normalize(apply_placement(rgb, place(rgb.size, self._recipe), "bilinear"), "HWC")


class RuCLIPProcessor:
    """The interface of `ruclip.RuCLIPProcessor`. It pickles, and needs no youtokentome."""

    eos_id = 3
    bos_id = 2
    unk_id = 1
    pad_id = 0

    def __init__(
        self,
        tokenizer_path: str | PathLike[str],
        image_size: int = 224,
        text_seq_length: int = 77,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> None:
        self.mean = list(CLIP_MEAN) if mean is None or len(mean) == 0 else mean
        self.std = list(CLIP_STD) if std is None or len(std) == 0 else std
        recipe = Recipe(
            size=image_size, context_length=text_seq_length, mean=self.mean, std=self.std, crop="ruclip"
        )
        self.image_size = image_size
        self.text_seq_length = text_seq_length
        self.image_transform = _ImageTransform(recipe)
        vocabulary = load_yttm(fspath(tokenizer_path))
        self.tokenizer = BPE(vocabulary)
        # ruCLIP frames a caption with its own ids, whatever the model file says.
        vocabulary.prefix, vocabulary.suffix, vocabulary.pad = [self.bos_id], [self.eos_id], self.pad_id
        self._tokenizer = Tokenizer(vocabulary, text_seq_length)

    @classmethod
    def from_pretrained(cls, folder: str | PathLike[str]) -> Self:
        found = find_folder(fspath(folder))
        settings = read_settings(found, hugging_face=False)
        return cls(
            f"{found.location.rstrip('/')}/{MODEL_FILE}",
            image_size=settings["size"],
            text_seq_length=settings["context_length"],
            mean=list(settings.get("mean", ())),
            std=list(settings.get("std", ())),
        )

    def encode_text(self, text: str) -> torch.Tensor:
        return self._encode([text])[0]

    def prepare_tokens(self, tokens: Sequence[int]) -> torch.Tensor:
        """Pad to length, or cut to it keeping the last token."""
        ids = [int(token) for token in tokens]
        if len(ids) > self.text_seq_length:
            ids = ids[: self.text_seq_length - 1] + ids[-1:]
        return torch.tensor(ids + [self.pad_id] * (self.text_seq_length - len(ids)))

    def decode_text(self, encoded: torch.Tensor) -> str:
        """The text of a row. Of a batch, as in ruCLIP, that of its first row."""
        specials = [self.eos_id, self.bos_id, self.unk_id, self.pad_id]
        return self.tokenizer.decode(encoded.tolist(), ignore_ids=specials)[0]

    def __call__(self, text: str | Sequence[str] | None = None, images: Any = None, **kwargs: Any) -> Inputs:
        """Other arguments are ignored, as in ruCLIP, whose predictor passes some."""
        inputs = Inputs()
        if text is not None:
            inputs["input_ids"] = self._encode(list_texts(text))
        if images is not None:
            batch = [images] if isinstance(images, Image.Image) else images
            inputs["pixel_values"] = torch.stack([self.image_transform(image) for image in batch])
        return inputs

    def _encode(self, texts: list[str]) -> torch.Tensor:
        # Callers change this attribute, as they may in ruCLIP. The recipe refuses a length past its limit.
        if self.text_seq_length != self._tokenizer.context_length:
            self._tokenizer.context_length = Recipe(context_length=self.text_seq_length).context_length
        return torch.from_numpy(self._tokenizer.encode(texts).ids.astype(np.int64))


class BPE:
    """`RuCLIPProcessor.tokenizer`: the methods of `youtokentome.BPE`, for code that reaches into it."""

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
