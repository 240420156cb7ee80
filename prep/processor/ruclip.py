"""A stand-in for the `ruclip` package's processor, with the same ids and pixels."""

from collections.abc import Sequence
from os import PathLike, fspath
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from prep.pixels.geometry import place
from prep.pixels.normalize import Normalize
from prep.pixels.stills import apply_placement
from prep.processor.batches import list_texts
from prep.processor.inputs import Inputs
from prep.processor.ruclip_bpe import BPE
from prep.recipe import CLIP_MEAN, CLIP_STD, Recipe
from prep.text.folder import find_folder
from prep.text.pretrained import load_yttm
from prep.text.settings import read_settings
from prep.text.tokenizer import Tokenizer
from prep.text.yttm import MODEL_FILE


class _ImageTransform:
    """ruCLIP's random crop is square and as large as the image, so it always falls back to the centre."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._normalize = Normalize(recipe.mean, recipe.std)

    def __call__(self, image: Image.Image) -> torch.Tensor:
        # Not `fit_image`: ruCLIP drops an alpha channel where that puts the image over white.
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
        self._tokenizer.context_length = self.text_seq_length  # a plain attribute, which callers change
        return torch.from_numpy(self._tokenizer.encode(texts).ids.astype(np.int64))
