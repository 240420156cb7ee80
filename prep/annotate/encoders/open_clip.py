"""Models of open_clip, with its own transform and tokenizer."""

import ast
import logging
import os
import pickle
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from prep.annotate.encoders.loaded import LoadedEncoder
from prep.annotate.models import first_line
from prep.annotate.options import ModelOptions
from prep.errors import PrepError, UsageError
from prep.progress import Progress

# The settings of a training run that shape its model or its inputs, and that its checkpoints do not hold.
_OF_A_RUN = (
    *("force_quick_gelu", "force_custom_text", "force_image_size", "force_context_length"),
    *("image_mean", "image_std", "image_interpolation", "image_resize_mode"),
)


class OpenClipEncoder(LoadedEncoder):
    """`name` is `ARCHITECTURE:TAG`, `ARCHITECTURE:CHECKPOINT`, `hf-hub:ID`, a folder or a checkpoint."""

    def __init__(self, name: str, options: ModelOptions, progress: Progress) -> None:
        try:
            import open_clip
        except ImportError:
            raise UsageError(f"{name} needs open_clip: pip install 'clip-prep[open-clip]'") from None
        super().__init__(name, partial(self._loaded, open_clip), options, progress)

    def _loaded(self, library: Any, dtype: torch.dtype) -> Any:
        name, quiet = self.name, logging.root.manager.disable
        logging.disable(logging.ERROR)  # It logs each error that it then raises.
        try:
            return self._load(library, name, dtype)
        except PrepError:
            raise
        except pickle.UnpicklingError:
            raise UsageError(
                f"{name} is damaged, or holds more than weights: save its state_dict alone"
            ) from None
        except Exception as error:  # noqa: BLE001  Each kind of file has a reader with errors of its own.
            cause = "its weights are of another architecture" if "state_dict for" in str(error) else None
            raise UsageError(f"cannot load the model {name!r}: {cause or first_line(error)}") from None
        finally:
            logging.disable(quiet)

    def _load(self, library: Any, name: str, dtype: torch.dtype) -> Any:
        architecture, checkpoint, settings = _arguments(library, name)
        # Without `require_pretrained`, it would go on with random weights.
        weights = (
            {"load_weights": False, "pretrained_text": False} if checkpoint else {"require_pretrained": True}
        )
        with torch.random.fork_rng(devices=[]):
            model, _, self._transform = library.create_model_and_transforms(
                architecture, **weights, **settings
            )
        if checkpoint:
            library.load_checkpoint(model, checkpoint, weights_only=True)
        self._tokenizer = library.get_tokenizer(architecture, settings.get("force_context_length"))
        return model.to(dtype)

    def _resize(self, pictures: np.ndarray) -> np.ndarray:
        return np.stack([self._transform(Image.fromarray(picture)).numpy() for picture in pictures])

    def _see(self, pixels: torch.Tensor) -> Any:
        return self._model.encode_image(pixels.to(self.dtype))

    def _read(self, texts: list[str]) -> Any:
        return self._model.encode_text(self._tokenizer(texts).to(self.device))


def _arguments(library: Any, name: str) -> tuple[str, str | None, dict[str, Any]]:
    """The architecture, the checkpoint if there is one, and how to make the model."""
    if os.path.isdir(name) or name.startswith(("hf-hub:", "local-dir:")):
        return "local-dir:" * os.path.isdir(name) + name, None, {}
    architecture, _, weights = ("", "", name) if os.path.isfile(name) else name.partition(":")
    if architecture and (architecture := architecture.replace("/", "-")) not in library.list_models():
        raise UsageError(f"cannot load the model {name!r}: open_clip has no architecture {architecture}")
    if not os.path.isfile(weights):
        if weights not in (tags := library.list_pretrained_tags_by_model(architecture)):
            raise UsageError(
                f"{name} names no weights: after '{architecture}:' comes a checkpoint's file"
                + (f", or one of {', '.join(tags)}" if tags else "")
            )
        # It would only warn that these weights were trained with another activation.
        quick = library.get_pretrained_cfg(architecture, weights).get("quick_gelu", False)
        return architecture, None, {"pretrained": weights, "force_quick_gelu": quick}
    run = _training_run(Path(weights))
    if not (architecture := architecture or run.get("model", "")):
        raise UsageError(f"{name} does not say what model it is for: name that too, as in ViT-B-32:{name}")
    # A run that began from a tag prepared its pictures as that tag says.
    tag = library.get_pretrained_cfg(architecture, run.get("pretrained", ""))
    settings = {key: run.get(key) or tag.get(key.removeprefix("image_")) for key in _OF_A_RUN}
    if isinstance(sides := settings["force_image_size"], list) and len(sides) == 1:
        settings["force_image_size"] = sides[0]
    return architecture, weights, {key: value for key, value in settings.items() if value}


def _training_run(checkpoint: Path) -> dict[str, Any]:
    """open_clip's training writes its arguments to `params.txt`, beside the folder of its checkpoints."""
    run: dict[str, Any] = {}
    if (file := checkpoint.absolute().parent.parent / "params.txt").is_file():
        for key, _, text in (line.partition(": ") for line in file.read_text(errors="replace").splitlines()):
            try:
                run[key] = ast.literal_eval(text) if key in _OF_A_RUN else text
            except (ValueError, SyntaxError):
                run[key] = text
    return run
