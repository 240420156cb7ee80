"""Models of the transformers library: CLIP, SigLIP, X-CLIP, DINOv2, and sentence models such as MiniLM."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

from prep.annotate.encoders.loaded import LoadedEncoder
from prep.annotate.models import ModelFiles
from prep.annotate.options import ModelOptions
from prep.dataset.reader import Selection
from prep.dataset.sample import Sample
from prep.errors import UsageError, require_choice
from prep.processor.batches import Decoded
from prep.processor.fitting import fit_images, fit_videos
from prep.processor.processor import Processor
from prep.progress import Progress

# The towers whose vector comes from one token, and that token.
_POOLED = {"clip": ("vision_model", 0), "siglip": ("text_model", -1), "dinov2": ("encoder", 0)}


def _model(files: ModelFiles, dtype: torch.dtype) -> Any:
    """Where only one token is read, the last MLP gets only that one, which saves a twentieth of the work."""
    model = files.weights("AutoModel", dtype)
    if pooled := _POOLED.get(model.config.model_type):
        *_, last = (one for name, one in getattr(model, pooled[0]).named_modules() if name.endswith(".mlp"))
        last.register_forward_pre_hook(lambda _, inputs: inputs[0][:, pooled[1], None])
    return model


class _Pretrained(LoadedEncoder):
    def __init__(self, files: ModelFiles, options: ModelOptions, progress: Progress) -> None:
        self._load_processor(files)
        super().__init__(files.name, partial(_model, files), options, progress)

    def _load_processor(self, files: ModelFiles) -> None:
        self._processor = Processor.from_pretrained(files.name)
        self._statistics = self._processor.recipe.mean, self._processor.recipe.std

    def _pixels(self, frames: torch.Tensor) -> torch.Tensor:
        """Frames stay uint8 until they are on the model's device. `Normalize` would take longer to import."""
        mean, std = (torch.tensor(one, device=self.device) for one in self._statistics)
        return ((frames / 255 - mean) / std).to(self.dtype).movedim(-1, -3).contiguous()


class FrameEncoder(_Pretrained):
    """CLIP and SigLIP."""

    def _resize(self, pictures: np.ndarray) -> np.ndarray:
        return fitted(pictures, self._processor)

    def _see(self, pixels: torch.Tensor) -> Any:
        return self._model.get_image_features(pixel_values=self._pixels(pixels)).pooler_output

    def _read(self, texts: list[str]) -> Any:
        inputs = {name: values.to(self.device) for name, values in self._processor(texts).items()}

        def read(rows: list[int], length: int) -> torch.Tensor:
            some = {name: values[rows, :length] for name, values in inputs.items()}
            return self._model.get_text_features(**some).pooler_output

        # CLIP takes its vector at the text's end, which nothing later reaches. SigLIP reads its padding.
        lengths = [most := inputs["input_ids"].shape[1]] * len(texts)
        if "attention_mask" in inputs and self._model.config.model_type != "siglip":
            lengths = (inputs["attention_mask"].sum(1) + 1).tolist()
        return _by_length(read, lengths, most)


class VideoEncoder(FrameEncoder):
    """X-CLIP, which sees a fixed number of frames together."""

    sees_clips = adapts_texts = True
    block = 8, 512

    def _fit(self, reader: Selection, sample: Sample) -> np.ndarray:
        clip = Decoded(list(reader.payload.pictures(sample)))
        recipe = self._processor.recipe.replace(frames=self._model.config.vision_config.num_frames)
        return fit_videos([clip], None, recipe, None, self._processor._view)[0]

    def _see(self, pixels: torch.Tensor) -> Any:
        """A CPU takes one clip at a time, which fits its cache, and rounds alike in any batch."""
        views, size = [], 1 if pixels.is_cpu else len(pixels)
        for number, clips in enumerate(pixels.split(size)):
            with self._progress.within(f"{number}/{len(pixels)} clips of this batch" * (len(pixels) > size)):
                views.append(self._see_together(clips))
        return torch.cat(views)

    def _see_together(self, pixels: torch.Tensor) -> torch.Tensor:
        model = self._model
        output = model.get_video_features(self._pixels(pixels))
        patches = model.prompts_visual_layernorm(output.last_hidden_state[:, 1:])
        patches = (patches @ model.prompts_visual_projection).unflatten(0, (len(pixels), -1)).float().mean(1)
        return torch.cat([output.pooler_output.float()[:, None], patches], dim=1)

    def _compare(self, views: torch.Tensor, texts: torch.Tensor) -> torch.Tensor:
        texts = texts.expand(len(views), -1, -1)
        adapted = texts + self._model.prompts_generator(texts.to(self.dtype), views[:, 1:].to(self.dtype))
        return torch.einsum("cd,ctd->ct", views[:, 0], normalize(adapted, dim=-1))


class PictureEncoder(_Pretrained):
    """DINOv2. It crops less than it resizes to, which no recipe can say."""

    reads = False

    def _load_processor(self, files: ModelFiles) -> None:
        self._images = files.load("AutoImageProcessor", backend="pil")
        self._statistics = self._images.image_mean, self._images.image_std

    def _resize(self, pictures: np.ndarray) -> np.ndarray:
        options = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_last"}
        return np.stack(self._images(list(pictures), **options)["pixel_values"]).transpose(0, 2, 3, 1)

    def _see(self, pixels: torch.Tensor) -> Any:
        return self._model(pixel_values=self._pixels(pixels)).pooler_output


class SentenceEncoder(_Pretrained):
    """BERT's kin, which give the mean of a text's tokens, or the first if sentence-transformers says so."""

    sees = False

    def _load_processor(self, files: ModelFiles) -> None:
        steps = {one["type"].rpartition(".")[2]: one["path"] for one in files.settings("modules.json") or ()}
        pooling = ("Pooling" in steps and files.settings(f"{steps['Pooling']}/config.json")) or {}
        modes = {key.removeprefix("pooling_mode_") for key, on in pooling.items() if "mode_" in key and on}
        modes = {mode.partition("_token")[0] for mode in modes} or {str(pooling.get("pooling_mode", "mean"))}
        others = steps.keys() - {"Transformer", "Pooling", "Normalize"}
        if others or modes not in ({"mean"}, {"cls"}):
            raise UsageError(
                f"{files.name} ends in {' and '.join(sorted(others or modes))}, which prep lacks"
            )
        self._first, self._tokenizer = modes == {"cls"}, files.load("AutoTokenizer", padding_side="right")
        self._length = ((steps and files.settings("sentence_bert_config.json")) or {}).get("max_seq_length")

    def _read(self, texts: list[str]) -> Any:
        most = self._length or min(
            self._tokenizer.model_max_length, self._model.config.max_position_embeddings
        )
        words = self._tokenizer(texts, truncation=True, max_length=most, return_attention_mask=True)

        def read(rows: list[int], length: int) -> torch.Tensor:
            some = {name: [values[row] for row in rows] for name, values in words.items()}
            inputs = self._tokenizer.pad(some, "max_length", length, return_tensors="pt").to(self.device)
            tokens, mask = (
                self._model(**inputs).last_hidden_state.float(),
                inputs["attention_mask"][..., None],
            )
            return tokens[:, 0] if self._first else (tokens * mask).sum(1) / mask.sum(1)

        return _by_length(read, list(map(len, words["input_ids"])), most)


def _by_length(read: Callable[[list[int], int], torch.Tensor], lengths: list[int], most: int) -> torch.Tensor:
    """A text is padded by its own length alone. In a low precision, its neighbours would change it."""
    groups = defaultdict(list)
    for row, length in enumerate(lengths):
        groups[min(-(-length // 8) * 8, most)].append(row)
    features = torch.cat([read(rows, length) for length, rows in groups.items()])
    return features[np.argsort([*chain(*groups.values())]).tolist()]


_KINDS: dict[str, type[_Pretrained]] = {
    **dict.fromkeys(("clip", "siglip"), FrameEncoder),
    "xclip": VideoEncoder,
    "dinov2": PictureEncoder,
    **dict.fromkeys(("bert", "distilbert", "mpnet", "roberta", "xlm-roberta"), SentenceEncoder),
}


def pretrained_kind(files: ModelFiles) -> type[_Pretrained]:
    kind = files.load("AutoConfig").model_type
    require_choice("the model's type", kind, _KINDS)
    return _KINDS[kind]


def fitted(pictures: np.ndarray, processor: Processor) -> np.ndarray:
    """A processor that a loader saved may crop less than it resizes to, and its view says so."""
    recipe, view = processor.recipe, processor._view
    if len(pictures) > 1:  # Frames are fitted as videos were.
        view = view.model_copy(update={"images": None})
    as_stored = pictures.shape[1:3] == (recipe.size,) * 2 and view.recipes(recipe)[1].size == recipe.size
    return pictures if as_stored else fit_images(list(pictures), recipe, view)
