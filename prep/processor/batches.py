"""Telling one item from a batch, for each form that text, images and videos come in."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from prep.errors import UsageError
from prep.frames.frames import Frames
from prep.pixels.stills import upright

_CHANNELS = (1, 3, 4)


class Decoded(NamedTuple):
    """A video that is already in memory."""

    frames: Sequence[Any]  # each is for `as_picture`
    fps: float | None = None


def is_encoded(item: Any) -> bool:
    """Whether this is a file: a path, its bytes, or an open one."""
    return isinstance(item, str | PathLike | bytes | bytearray | memoryview) or hasattr(item, "read")


def list_texts(text: Any) -> list[str]:
    texts = [text] if isinstance(text, str) else _items("text", text)
    # The types are checked together first, because a loop over the captions would slow tokenizing.
    if set(map(type, texts)) - {str}:
        for position, item in enumerate(texts):
            if not isinstance(item, str):
                raise UsageError(f"text[{position}] is {type(item).__name__}; it must be a string")
    return texts


def list_images(images: Any) -> list[Any]:
    """Each is a file, or an item for `as_picture`."""
    if isinstance(images, Frames):
        return [frame for clip in _clips(images) for frame in clip.frames]
    if is_encoded(images) or _is_picture(images):
        return [images]
    return _items("images", images)


def list_videos(videos: Any) -> list[Any]:
    """Each is a file or `Decoded`."""
    if is_encoded(videos) or isinstance(videos, Frames) or (_is_array(videos) and videos.ndim != 5):
        items = [videos]
    else:
        items = _items("videos", videos)
        if items and _is_picture(items[0]):
            items = [items]
    listed: list[Any] = []
    for item in items:
        if is_encoded(item):
            listed.append(item)
        elif isinstance(item, Frames):
            listed += _clips(item)
        elif _is_array(item) and item.ndim != 4:
            raise UsageError(
                f"a video's shape is {list(item.shape)}; it must be [T, H, W, C] or [T, C, H, W]"
            )
        else:
            listed.append(Decoded(_items("a video", item)))
    return listed


def as_picture(item: Any) -> Image.Image:
    """An upright PIL image, from one or from a uint8 array or tensor."""
    if isinstance(item, Image.Image):
        picture = upright(item)
    elif not _is_array(item):
        raise UsageError(f"it is {type(item).__name__}, not a PIL image, an array or a tensor")
    elif str(item.dtype).removeprefix("torch.") != "uint8":
        raise UsageError(
            f"its pixels are {item.dtype}, and their range is never guessed:"
            " give uint8, or declare the range with prep.Frames"
        )
    else:
        picture = Image.fromarray(_channels_last(item.cpu().numpy() if torch.is_tensor(item) else item))
    if 0 in picture.size:
        raise UsageError("it has no pixels")
    return picture


def _channels_last(array: np.ndarray) -> np.ndarray:
    if array.ndim == 3 and array.shape[2] not in _CHANNELS and array.shape[0] in _CHANNELS:
        array = array.transpose(1, 2, 0)
    if array.ndim != 2 and (array.ndim != 3 or array.shape[2] not in _CHANNELS):
        raise UsageError(f"its shape is {list(array.shape)}; it must be HWC or CHW with 1, 3 or 4 channels")
    return array[..., 0] if array.shape[2:] == (1,) else array


def _clips(frames: Frames) -> list[Decoded]:
    clips, metadata = frames.finalize("np", layout="BTHWC", encoding="uint8")
    return [Decoded(clip, metadata["fps"]) for clip in clips]


def _is_array(item: Any) -> bool:
    return isinstance(item, np.ndarray | torch.Tensor) and not (
        isinstance(item, np.ndarray) and item.dtype.kind in "OU"  # a column of paths
    )


def _is_picture(item: Any) -> bool:
    return isinstance(item, Image.Image) or (_is_array(item) and item.ndim < 4)


def _items(name: str, batch: Any) -> list[Any]:
    if not isinstance(batch, Iterable) or isinstance(batch, Mapping):
        raise UsageError(f"{name} cannot be {type(batch).__name__}")
    return list(batch)
