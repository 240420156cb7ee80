"""Clips and texts as vectors, from CLIP, SigLIP, X-CLIP and DINOv2.

What an encoder keeps of a clip is its "view", `[K, D]`. The first row is the clip's embedding. Only X-CLIP
has more, because it adapts each text to the patches of the clip that it is compared with.
"""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import torch
from torch.nn.functional import normalize

from prep.annotate.annotator import RunOptions
from prep.annotate.batches import captions_of, frames_of, prepared_batches
from prep.annotate.models import ModelFiles, inference
from prep.dataset.info import ShardInfo
from prep.dataset.reader import DatasetReader
from prep.dataset.sample import Sample
from prep.errors import PrepError, UsageError, require_choice
from prep.pixels.normalize import Normalize
from prep.processor.batches import Decoded
from prep.processor.fitting import fit_images, fit_videos
from prep.processor.processor import Processor
from prep.processor.view import View

_TEXTS_AT_ONCE = 128


class FrameEncoder:
    """CLIP and SigLIP, which see single pictures. A clip is the mean of its frames."""

    adapts_texts = False  # When it does, a stored embedding is not enough to compare a clip with a text.
    block = 256, 8192  # the clips and texts to compare at once

    def __init__(self, name: str, files: ModelFiles, options: RunOptions) -> None:
        self._name, self._batch_size = name, options.batch_size
        self._model = files.weights("AutoModel", options)
        self.device: torch.device = self._model.device
        self._normalize = Normalize(*self._load_processor(files), dtype=self._model.dtype).to(self.device)

    def views(self, reader: DatasetReader, shard: ShardInfo) -> Iterator[tuple[list[Sample], np.ndarray]]:
        """Each batch of the shard with its views, as float32 `[B, K, D]`."""

        def prepare(samples: list[Sample]) -> tuple[list[Sample], list[np.ndarray]]:
            return samples, [self._fit(reader, sample) for sample in samples]

        for samples, clips in prepared_batches(reader, shard, prepare, self._batch_size, self.device):
            with inference():
                pixels = self._normalize(torch.from_numpy(np.concatenate(clips)).to(self.device), "HWC")
                views = self._see(pixels, list(map(len, clips)))
            yield samples, self._checked(views)

    def texts(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        """A batch of features at a time, for `cosines`."""
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            inputs = self._processor(texts[first : first + _TEXTS_AT_ONCE]).to(self.device)
            with inference():
                features = self._model.get_text_features(**inputs).pooler_output
            yield self._checked(features)

    def cosines(self, views: np.ndarray, texts: np.ndarray) -> np.ndarray:
        """`[clips, texts]`"""
        with inference():
            return (
                self._compare(*(torch.tensor(each, device=self.device) for each in (views, texts)))
                .cpu()
                .numpy()
            )

    def own_cosines(self, samples: list[Sample], views: np.ndarray) -> list[np.ndarray]:
        """Each clip's cosines with its own captions."""
        captions = captions_of(samples)
        texts = np.concatenate(list(self.texts(list(chain(*captions)))))
        groups = np.split(texts, np.cumsum(list(map(len, captions)))[:-1])
        return [self.cosines(view[None], group)[0] for view, group in zip(views, groups, strict=True)]

    def _load_processor(self, files: ModelFiles) -> tuple[Sequence[float], Sequence[float]]:
        """Gives the mean and deviation. Pixels stay uint8 until they are on the model's device."""
        self._processor = Processor.from_pretrained(self._name)
        return self._processor.recipe.mean, self._processor.recipe.std

    def _fit(self, reader: DatasetReader, sample: Sample) -> np.ndarray:
        return self._resize(frames_of(reader, sample))

    def _resize(self, pictures: np.ndarray) -> np.ndarray:
        # A processor that a loader saved may crop less than it resizes to, and its view says so.
        recipe, view = self._processor.recipe, self._processor._view
        view = view if len(pictures) == 1 else View(stored=view.stored)  # Frames are fitted as videos were.
        fitted = pictures.shape[1:3] == (recipe.size,) * 2 and view.recipes(recipe)[1].size == recipe.size
        return pictures if fitted else fit_images(list(pictures), recipe, view)

    def _see(self, pixels: torch.Tensor, counts: list[int]) -> torch.Tensor:
        frames = normalize(self._frame_features(pixels).float(), dim=-1)
        return normalize(torch.stack([clip.mean(0) for clip in frames.split(counts)]), dim=-1)[:, None]

    def _frame_features(self, pixels: torch.Tensor) -> torch.Tensor:
        return self._model.get_image_features(pixel_values=pixels).pooler_output

    def _compare(self, views: torch.Tensor, texts: torch.Tensor) -> torch.Tensor:
        return views[:, 0] @ normalize(texts, dim=-1).T

    def _checked(self, features: torch.Tensor) -> np.ndarray:
        values = features.float().cpu().numpy()
        if not np.isfinite(values).all():
            raise PrepError(f"{self._name} gives values that are not numbers, in {self._model.dtype}")
        return values


class VideoEncoder(FrameEncoder):
    """X-CLIP, which sees a fixed number of frames together."""

    adapts_texts = True
    block = 8, 512

    def _fit(self, reader: DatasetReader, sample: Sample) -> np.ndarray:
        clip = Decoded(list(reader.payload.pictures(sample)))
        recipe = self._processor.recipe.replace(frames=self._model.config.vision_config.num_frames)
        return fit_videos([clip], None, recipe, None, self._processor._view)[0]

    def _see(self, pixels: torch.Tensor, counts: list[int]) -> torch.Tensor:
        model, clips = self._model, (len(counts), -1)
        output = model.get_video_features(pixels.unflatten(0, clips))
        patches = model.prompts_visual_layernorm(output.last_hidden_state[:, 1:])
        patches = (patches @ model.prompts_visual_projection).unflatten(0, clips).float().mean(1)
        return torch.cat([normalize(output.pooler_output.float(), dim=-1)[:, None], patches], dim=1)

    def _compare(self, views: torch.Tensor, texts: torch.Tensor) -> torch.Tensor:
        texts, dtype = texts.expand(len(views), -1, -1), self._model.dtype
        adapted = texts + self._model.prompts_generator(texts.to(dtype), views[:, 1:].to(dtype))
        return torch.einsum("cd,ctd->ct", views[:, 0], normalize(adapted, dim=-1))


class PictureEncoder(FrameEncoder):
    """DINOv2, which has no text. It crops less than it resizes to, which no recipe can say."""

    def _load_processor(self, files: ModelFiles) -> tuple[Sequence[float], Sequence[float]]:
        self._images = files.load("AutoImageProcessor", backend="pil")
        return self._images.image_mean, self._images.image_std

    def _resize(self, pictures: np.ndarray) -> np.ndarray:
        options = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_last"}
        return np.stack(self._images(list(pictures), **options)["pixel_values"]).transpose(0, 2, 3, 1)

    def _frame_features(self, pixels: torch.Tensor) -> torch.Tensor:
        return self._model(pixel_values=pixels).pooler_output


_ENCODERS = {"clip": FrameEncoder, "siglip": FrameEncoder, "xclip": VideoEncoder, "dinov2": PictureEncoder}


def load_encoder(model: str, options: RunOptions, *, with_text: bool) -> FrameEncoder:
    files = ModelFiles(model)
    kind = files.load("AutoConfig").model_type
    require_choice("the model's type", kind, _ENCODERS)
    if with_text and _ENCODERS[kind] is PictureEncoder:
        raise UsageError(f"{model} sees only pictures: for text, choose a CLIP, SigLIP or X-CLIP model")
    return _ENCODERS[kind](model, files, options)
