"""A user's model object, which gets the tensors that the loader gives in evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from prep.annotate.encoders.encoder import Encoder, unit
from prep.annotate.encoders.pretrained import fitted
from prep.annotate.models import choose_device, first_line, inference
from prep.annotate.options import ModelOptions
from prep.dataset.reader import Selection
from prep.dataset.sample import Sample
from prep.errors import UsageError
from prep.pixels.normalize import Normalize
from prep.processor.processor import Processor
from prep.processor.view import central, choose_places
from prep.progress import Progress


class LiveEncoder(Encoder):
    """The model may be in the middle of training. It is not moved or cast, and gets its modes back."""

    def __init__(
        self,
        model: Any,
        reader: Selection,
        options: ModelOptions,
        progress: Progress,
        *,
        frames: bool,
        texts: bool,
    ) -> None:
        name, self._model, self._given = type(model).__name__, model, options.processor is not None
        of_images, of_videos = (hasattr(model, f"encode_{what}") for what in ("image", "video"))
        self.sees, self.reads = of_images or of_videos, hasattr(model, "encode_text")
        if (frames and not self.sees) or (texts and not self.reads):
            raise UsageError(
                f"{name} has no {'encode_image or encode_video' if self.reads else 'encode_text'}"
            )
        if self._given and not isinstance(options.processor, Processor):
            raise UsageError("processor must be a prep.Processor, such as the training loader's `processor`")
        if options.precision == "int8":
            raise UsageError(
                f"int8 would change the layers of {name}: give a model's folder, or another precision"
            )
        self._processor = options.processor or Processor.from_pretrained(reader.store.root)
        recipe = self._processor.recipe
        self._normalize = Normalize(recipe.mean, recipe.std)
        self.sees_clips = of_videos and not (of_images and recipe.frames == 1)

        self._modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
        weights = list(model.parameters()) if self._modules else []
        largest = max(
            weights, key=torch.numel, default=torch.empty(0, device=choose_device(options.device or "cpu"))
        )
        if options.device and choose_device(options.device).type != largest.device.type:
            raise UsageError(f"{name} is on {largest.device}, and prep does not move it to {options.device}")
        # Some models keep their embeddings in float32, and all else in half.
        halves = [one.dtype for one in weights if one.dtype in (torch.float16, torch.bfloat16)]
        super().__init__(name, largest.device, [*halves, torch.float32][0], options.batch_size, progress)
        self._autocast = getattr(torch, options.precision) if options.precision.endswith("16") else None
        self.precision = options.precision if self._autocast else self.precision

    def _fit(self, reader: Selection, sample: Sample) -> np.ndarray:
        about, recipe = sample.description(), self._processor.recipe
        count = 1 if reader.recipe.frames == 1 and not self.sees_clips else recipe.frame_count
        places = choose_places(
            reader.recipe, about["timestamps"], about["fps"], count, self._processor._view.fps
        )
        distinct, order = np.unique(places, return_inverse=True)
        pictures = reader.payload.pictures(sample, distinct.tolist())
        if self._given:
            return fitted(pictures, self._processor)[order]
        top, left = (central(length, recipe.size) for length in pictures.shape[1:3])
        return pictures[order, top : top + recipe.size, left : left + recipe.size]

    def _views(self, pixels: np.ndarray, counts: list[int], digests: list[bytes]) -> np.ndarray:
        """It gets whole batches, as it does from a loader."""
        if self.sees_clips:
            return super()._views(pixels, counts, digests)
        frames = self._checked(self._see(torch.from_numpy(pixels).to(self.device)), len(pixels))
        return unit(unit(frames).reshape(len(counts), counts[0], -1).sum(1))[:, None]

    def _see(self, pixels: torch.Tensor) -> Any:
        method = "encode_video" if self.sees_clips else "encode_image"
        return self._call(method, self._normalize(pixels, "HWC").to(self.dtype))

    def _read(self, texts: list[str]) -> Any:
        return self._call("encode_text", self._processor(texts)["input_ids"].to(self.device))

    def _call(self, method: str, inputs: torch.Tensor) -> Any:
        try:
            # Weights that autocast kept from here would have no gradient in the caller's next step.
            with torch.autocast(self.device.type, self._autocast, bool(self._autocast), cache_enabled=False):
                return getattr(self._model, method)(inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise UsageError(f"{self.name}.{method} fails on {list(inputs.shape)}: {cause}") from error

    @contextmanager
    def _running(self) -> Iterator[None]:
        modes = [module.training for module in self._modules]
        try:
            if self._modules:
                self._model.eval()
            with inference(self.device, exact=False):
                yield
        finally:
            # `train` reaches the modules inside, which come later here, and may do more than set the mode.
            for module, mode in zip(self._modules, modes, strict=True):
                if module.training != mode:
                    module.train(mode)
