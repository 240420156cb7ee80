"""Anything that turns frames or texts into vectors."""

import os
import re

from prep.annotate.annotator import Model, is_name, model_object
from prep.annotate.encoders.encoder import Encoder
from prep.annotate.encoders.live import LiveEncoder
from prep.annotate.encoders.open_clip import OpenClipEncoder
from prep.annotate.encoders.pretrained import pretrained_kind
from prep.annotate.models import ModelFiles
from prep.annotate.options import ModelOptions
from prep.dataset.reader import Selection
from prep.errors import UsageError
from prep.progress import Progress

__all__ = ["Encoder", "load_encoder"]


def load_encoder(
    model: Model,
    reader: Selection,
    options: ModelOptions,
    progress: Progress,
    *,
    frames: bool = True,
    texts: bool = True,
) -> Encoder:
    """Refuses a model that cannot take what is asked for. A model object gets the tensors of `reader`.

    `auto` is float32 until `hasten` is called.
    """
    if not is_name(model):
        return LiveEncoder(model_object(model), reader, options, progress, frames=frames, texts=texts)
    if options.processor is not None:
        raise UsageError("processor is for a model object: a folder has its own")
    if _is_of_open_clip(name := os.fspath(model)):
        return OpenClipEncoder(name, options, progress)
    files = ModelFiles(name)
    try:
        kind = pretrained_kind(files)
    except UsageError:
        if not files.settings("open_clip_config.json"):
            raise
        return OpenClipEncoder(name if os.path.isdir(name) else f"hf-hub:{name}", options, progress)
    if texts and not kind.reads:
        raise UsageError(f"{name} sees only pictures: for text, choose a model such as CLIP or SigLIP")
    if frames and not kind.sees:
        raise UsageError(f"{name} reads only text: it serves only `prep embed --captions caption`")
    return kind(files, options, progress)


def _is_of_open_clip(name: str) -> bool:
    if os.path.isdir(name):
        return os.path.exists(f"{name}/open_clip_config.json") and not os.path.exists(f"{name}/config.json")
    return os.path.isfile(name) or bool(re.match(r"[\w.-]{2,}:(?!//)|(ViT-|RN\d)[\w/-]*$", name))
