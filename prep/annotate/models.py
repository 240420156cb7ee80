"""Loading and running the models of the transformers library."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from prep.annotate.annotator import RunOptions
from prep.errors import PrepError, UsageError
from prep.text.folder import cached_during_outage

_UNUSED_WEIGHTS = ("logit_scale", "logit_bias", "mask_token")


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:  # A build of torch without CUDA asserts.
        raise UsageError(f"device {name!r} cannot be used: {str(error).splitlines()[0]}") from None
    return device


class ModelFiles:
    """A model's folder or hub id. Code that comes with a model is never run."""

    def __init__(self, model: str) -> None:
        try:
            import transformers
        except ImportError:
            raise UsageError("models need transformers: pip install 'clip-prep[score]'") from None
        self._model, self._library = model, transformers
        self._options = {"trust_remote_code": False, "local_files_only": bool(cached_during_outage(model))}

    def load(self, auto_class: str, **options: Any) -> Any:
        logging = self._library.logging
        verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            return getattr(self._library, auto_class).from_pretrained(self._model, **self._options, **options)
        except Exception as error:  # noqa: BLE001  Each kind of file has a reader with errors of its own.
            cause = str(error).strip().partition("\n")[0]
            place = "" if os.path.isdir(self._model) else ", which is no folder here, from the hub"
            raise UsageError(f"cannot load the model {self._model!r}{place}: {cause}") from None
        finally:
            logging.set_verbosity(verbosity)
            if bars:
                logging.enable_progress_bar()

    def weights(self, auto_class: str, options: RunOptions) -> Any:
        device = choose_device(options.device)
        model, found = self.load(
            auto_class, dtype=getattr(torch, options.precision), output_loading_info=True
        )
        # transformers would fill these with random numbers, and the results would look like any others.
        if missing := sorted(key for key in found["missing_keys"] if not key.endswith(_UNUSED_WEIGHTS)):
            raise UsageError(f"cannot load the model {self._model!r}: its weights lack {missing[0]}")
        with inference():
            return model.to(device)


@contextmanager
def inference() -> Iterator[None]:
    """By default cuDNN convolves float32 with 10 bits of mantissa, so a GPU would disagree with a CPU."""
    try:
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield
    except torch.OutOfMemoryError:
        raise PrepError(
            "the GPU is out of memory: lower --batch-size, or pass --precision bfloat16"
        ) from None
