"""Caption-to-video similarity from a CLIP, SigLIP or X-CLIP model of the transformers library."""

from collections.abc import Sequence

import numpy as np
import torch

from prep.errors import UsageError, require_choice
from prep.processor.inputs import Inputs
from prep.processor.processor import Processor
from prep.text.folder import cached_during_outage


class Similarity:
    def __init__(self, model: str, device: str | None) -> None:
        try:
            import transformers
        except ImportError:
            raise UsageError("scoring needs transformers: pip install 'clip-prep[score]'") from None
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            self._device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
            torch.empty(0, device=self._device)
        except (RuntimeError, AssertionError) as error:  # a build of torch without CUDA asserts
            raise UsageError(f"device {device!r} cannot be used: {str(error).splitlines()[0]}") from None
        options = {"trust_remote_code": False, "local_files_only": cached_during_outage(model) is not None}
        try:
            config = transformers.AutoConfig.from_pretrained(model, **options)
            require_choice("the model's type", config.model_type, ("clip", "siglip", "xclip"))
            self._model = transformers.AutoModel.from_pretrained(model, dtype=torch.float32, **options)
            self._model.to(self._device)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot load the model {model!r}: {str(error).splitlines()[0]}") from None
        self._sees_time = config.model_type == "xclip"
        self._processor = Processor.from_pretrained(model)

    def prepare(self, clips: Sequence[np.ndarray], captions: Sequence[Sequence[str]]) -> Inputs:
        text = [caption for group in captions for caption in group]
        if self._sees_time:
            return self._processor(text, videos=list(clips))
        return self._processor(text, images=[frame for clip in clips for frame in clip])

    @torch.inference_mode()
    def __call__(self, inputs: Inputs, counts: Sequence[int]) -> list[float]:
        """Each clip's cosine similarity to its own `counts` captions, averaged over them."""
        output = self._model(**inputs.to(self._device))
        if self._sees_time:
            cosines = output.logits_per_video / self._model.logit_scale.exp()
        else:
            clips = output.image_embeds.unflatten(0, (len(counts), -1)).mean(dim=1)
            cosines = torch.nn.functional.normalize(clips, dim=-1) @ output.text_embeds.T
        blocks = cosines.cpu().split(list(counts), dim=1)
        return [float(block[clip].mean()) for clip, block in enumerate(blocks)]
