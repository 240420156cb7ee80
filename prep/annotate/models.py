"""Loading a model, and running it without a trace in the caller's settings."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from prep.annotate.layers import use_int8
from prep.errors import PrepError, UsageError
from prep.progress import Progress
from prep.text.folder import cached_during_outage

_UNUSED_WEIGHTS = ("logit_scale", "logit_bias", "mask_token", "pooler.dense.weight", "pooler.dense.bias")


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:  # A build of torch without CUDA asserts.
        raise UsageError(f"device {name!r} cannot be used: {str(error).splitlines()[0]}") from None
    return device


def placed(load: Callable[[torch.dtype], Any], device: str | None, precision: str, progress: Progress) -> Any:
    """A model on its device and in its precision, which tells `progress` of each layer that it passes."""
    place = choose_device(device)
    model = load(torch.float32 if precision == "int8" else getattr(torch, precision))
    if precision == "int8":
        use_int8(model)

    def passing(where: str, *_: Any) -> None:
        progress.step(where)

    for name, layers in model.named_modules():
        if isinstance(layers, torch.nn.ModuleList):
            tower = "text " if "text" in name else "vision " if "vis" in name else ""
            for number, layer in enumerate(layers, 1):
                layer.register_forward_hook(partial(passing, f"{tower}layer {number}/{len(layers)}"))
    with inference(place):
        return model.to(place).eval()


@contextmanager
def inference(device: torch.device, *, exact: bool = True) -> Iterator[None]:
    """No gradients, and none of the caller's autocast. With `exact`, float32 keeps all its bits.

    By default cuDNN convolves float32 with 10 bits of mantissa, so a GPU would disagree with a CPU.
    """
    backends: Any = torch.backends
    cuda, cpu = (backends.cudnn.conv, backends.cuda.matmul), (backends.mkldnn.conv, backends.mkldnn.matmul)
    with ExitStack() as stack:
        # A setting reads as the one above it until it is set itself, and must go on following that one.
        # So those above come first, and only what still differs is touched.
        for setting in (backends, backends.cudnn, *cuda, *cpu) if exact else ():
            if setting.fp32_precision != "ieee":
                stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
                setting.fp32_precision = "ieee"
        try:
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                yield
        except torch.OutOfMemoryError:
            raise PrepError("the GPU is out of memory: lower --batch-size") from None


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


class ModelFiles:
    """A folder or hub id of the transformers library. Code that comes with a model is never run."""

    def __init__(self, name: str) -> None:
        if not (os.path.isdir(name) or re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)):
            raise UsageError(f"cannot load the model {name!r}: it is no folder here, no file and no hub id")
        try:
            import transformers
        except ImportError:
            raise UsageError("models need transformers: pip install 'clip-prep[score]'") from None
        self.name, self._library = name, transformers
        self._cached_only = bool(cached_during_outage(name))

    def load(self, auto_class: str, **options: Any) -> Any:
        with self._loading():
            return getattr(self._library, auto_class).from_pretrained(
                self.name, trust_remote_code=False, local_files_only=self._cached_only, **options
            )

    def settings(self, file: str) -> Any:
        """What a JSON file holds, or None where the model has no such file."""
        with self._loading():
            path = self._library.utils.cached_file(
                self.name,
                file,
                local_files_only=self._cached_only,
                _raise_exceptions_for_missing_entries=False,
            )
            return path and json.loads(Path(path).read_bytes())

    def weights(self, auto_class: str, dtype: torch.dtype) -> Any:
        model, found = self.load(auto_class, dtype=dtype, output_loading_info=True)
        # transformers would fill these with random numbers, and the results would look like any others.
        if missing := sorted(key for key in found["missing_keys"] if not key.endswith(_UNUSED_WEIGHTS)):
            raise UsageError(f"cannot load the model {self.name!r}: its weights lack {missing[0]}")
        return model

    @contextmanager
    def _loading(self) -> Iterator[None]:
        logging = self._library.logging
        verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        except Exception as error:  # noqa: BLE001  Each kind of file has a reader with errors of its own.
            place = "" if os.path.isdir(self.name) else ", which is no folder here, from the hub"
            raise UsageError(f"cannot load the model {self.name!r}{place}: {first_line(error)}") from None
        finally:
            logging.set_verbosity(verbosity)
            if bars:
                logging.enable_progress_bar()
