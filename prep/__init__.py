"""Videos, images and captions to WebDataset shards for contrastive training.

`open` and the names in `__all__` are the public interface; every submodule is private. They load on first
use, so `import prep` costs nothing and never brings in torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "build_dataset": "prep.builder.api",
    "merge_datasets": "prep.curate.merge",
    "compare": "prep.comparing.compare",
    "open": "prep.opened",
    "Recipe": "prep.recipe",
    "Processor": "prep.processor.processor",
    "RuCLIPProcessor": "prep.processor.ruclip",
    "Normalize": "prep.pixels.normalize",
    "Loader": "prep.loader.loader",
    "Dataset": "prep.loader.dataset",
    "stream": "prep.loader.streaming",
    "collate": "prep.loader.items",
    "VideoReader": "prep.video.reader",
    "VideoClips": "prep.video.clips",
    "Frames": "prep.frames.frames",
    "PrepError": "prep.errors",
    "UsageError": "prep.errors",
    "MediaError": "prep.errors",
    "DatasetError": "prep.errors",
}
__all__ = [name for name in _HOMES if name != "open"]  # `from prep import *` must not hide the builtin.


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'prep' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]
