"""Real models and their own preprocessing, each loaded once in a run of the tests."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers
from huggingface_hub import hf_hub_download

from tests.text.samples import XCLIP

SIGLIP = "google/siglip-base-patch16-224"
SIGLIP2 = "google/siglip2-base-patch16-224"


@cache
def real_model(hub_id):
    return transformers.AutoModel.from_pretrained(hub_id)


@cache
def their_processor(hub_id):
    if hub_id == SIGLIP2:
        # AutoProcessor gives Gemma's tokenizer, which leaves the lower-casing that it needs to the caller.
        images = transformers.AutoImageProcessor.from_pretrained(hub_id, backend="pil")
        return transformers.SiglipProcessor(images, transformers.Siglip2Tokenizer.from_pretrained(hub_id))
    return transformers.AutoProcessor.from_pretrained(hub_id, backend="pil")


def their_inputs(hub_id, captions, pictures):
    """The call that the model's page shows. X-CLIP takes the pictures as one video."""
    padding = {"padding": "max_length", "truncation": True, "max_length": 77 if hub_id == XCLIP else 64}
    return dict(their_processor(hub_id)(text=captions, images=pictures, return_tensors="pt", **padding))


def saved_by_transformers(hub_id):
    """The model and its processor after `save_pretrained`, with a link in place of a copy of the weights."""
    return Path(_saved(hub_id).name)


@cache
def _saved(hub_id):
    folder = TemporaryDirectory()
    their_processor(hub_id).save_pretrained(folder.name)
    transformers.AutoConfig.from_pretrained(hub_id).save_pretrained(folder.name)
    Path(folder.name, "model.safetensors").symlink_to(hf_hub_download(hub_id, "model.safetensors"))
    return folder
