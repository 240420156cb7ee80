"""A video tensor that declares what it is."""

from collections.abc import Sequence
from copy import copy
from itertools import pairwise
from math import isfinite
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from PIL import Image

from prep.errors import UsageError, require_choice
from prep.frames.files import WRITERS
from prep.frames.steps import TimedClips, run_step
from prep.frames.value_range import Bounds, Encoding, ValueRange

_INSIDE = "BTHWC"


class Finalized(NamedTuple):
    frames: Any
    metadata: dict[str, Any]


class Frames:
    """A clip or a batch of clips, with its layout, value range and timing stated and never guessed.

    `layout` names the axes: T, H, W and C in any order, with B for a batch. Float data needs a `value_range`:
    (0, 1), (-1, 1), or "normalized" with `mean` and `std`. `fps` and `timestamps` each imply the other, and
    hold for every clip of a batch.
    """

    def __init__(
        self,
        data: torch.Tensor | np.ndarray,
        *,
        layout: str,
        encoding: Encoding | None = None,
        value_range: Bounds | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        fps: float | None = None,
        timestamps: Sequence[float] | None = None,
    ) -> None:
        self._data = _as_tensor(data)
        self._layout = layout
        sizes = _sizes(self._data.shape, layout)
        actual: Encoding = "uint8" if self._data.dtype == torch.uint8 else "float"
        if encoding not in (None, actual):
            raise UsageError(f"encoding is {encoding!r}, but the data is {self._data.dtype}")
        self._range = ValueRange.declare(actual, value_range, mean, std)
        for name, values in (("mean", self._range.mean), ("std", self._range.std)):
            if values is not None and len(values) not in (1, sizes["C"]):
                raise UsageError(f"{name} has {len(values)} values for {sizes['C']} channels")
        self._fps, self._timestamps = _timing(fps, timestamps, sizes["T"])
        self._steps: tuple[tuple[str, dict[str, Any]], ...] = ()

    data = property(lambda self: self._data, doc="The tensor, before any pending step.")
    layout = property(lambda self: self._layout)
    encoding = property(lambda self: self._range.encoding)
    value_range = property(lambda self: self._range.bounds)
    mean = property(lambda self: self._range.mean)
    std = property(lambda self: self._range.std)
    fps = property(lambda self: self._fps)
    timestamps = property(lambda self: self._timestamps)
    pending = property(
        lambda self: tuple(name for name, _ in self._steps), doc="Names of steps still to run."
    )

    def __repr__(self) -> str:
        return (
            f"Frames({self._data.dtype} {list(self._data.shape)}, layout={self.layout!r},"
            f" value_range={self.value_range!r}, fps={self.fps}, pending={self.pending})"
        )

    def with_step(self, name: str, /, **options: Any) -> Self:
        """The same frames with one more step pending, such as `with_step("interpolate", exp=2)`."""
        frames = copy(self)
        frames._steps = (*self._steps, (name, options))
        return frames

    def finalize(
        self,
        output_type: Literal["np", "pt", "pil"] = "np",
        *,
        layout: str | None = None,
        encoding: Encoding | None = None,
        value_range: Bounds | None = None,
    ) -> Finalized:
        """Run the pending steps and convert. An array or a tensor keeps what is not asked to change."""
        require_choice("output_type", output_type, ("np", "pt", "pil"))
        if output_type == "pil":
            if layout is not None or value_range is not None or encoding not in (None, "uint8"):
                raise UsageError("output_type 'pil' is always uint8, and takes no layout or value_range")
            layout, encoding = _INSIDE if "B" in self.layout else _INSIDE[1:], "uint8"
        layout = layout or self.layout
        target = self._target_range(encoding, value_range)
        _check_layout(layout)
        clips = _rearrange(self._data, self.layout, _INSIDE)
        if "B" not in layout and len(clips) > 1:
            raise UsageError(f"layout {layout!r} has no B, but there are {len(clips)} clips")

        video = TimedClips(clips, self.timestamps, (False,) * clips.shape[1])
        for name, options in self._steps:
            video = run_step(name, options, video, self._range)
        tensor = _rearrange(self._range.convert(video.clips, target), _INSIDE, layout).contiguous()
        metadata = {
            "layout": layout,
            "encoding": target.encoding,
            "value_range": target.bounds,
            "mean": target.mean,
            "std": target.std,
            "fps": self.fps and self.fps * video.fps_multiplier,
            "fps_multiplier": video.fps_multiplier,
            "timestamps": video.timestamps,
            "synthetic": video.synthetic,
            "steps": self.pending,
        }
        if output_type == "pt":
            return Finalized(tensor, metadata)
        array = (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()
        return Finalized(array if output_type == "np" else _to_images(array), metadata)

    def save(self, *paths: str | PathLike[str]) -> None:
        """Run the pending steps and write an `.mp4` or a `.gif` for each clip."""
        count = self._data.shape[self.layout.index("B")] if "B" in self.layout else 1
        if len(paths) != count:
            raise UsageError(f"save needs one path for each clip: {count}, not {len(paths)}")
        files = [Path(path) for path in paths]
        for file in files:
            require_choice(f"the suffix of {file}", file.suffix.lower(), WRITERS)
        if self.fps is None:
            raise UsageError(
                "saving needs to know how fast the frames play: give Frames an fps or timestamps"
            )
        clips, metadata = self.finalize("pt", layout=_INSIDE, encoding="uint8")
        for file, clip in zip(files, clips, strict=True):
            rgb = clip.expand(-1, -1, -1, 3).contiguous().cpu().numpy()
            WRITERS[file.suffix.lower()](file, rgb, metadata["timestamps"], metadata["fps"])

    def _target_range(self, encoding: Encoding | None, bounds: Bounds | None) -> ValueRange:
        if bounds is None and encoding in (None, self.encoding):
            return self._range
        if encoding is None:
            encoding = "uint8" if bounds in ((0, 255), [0, 255]) else "float"
        if bounds is None and encoding == "float":
            bounds = (0, 1)
        return ValueRange.declare(
            encoding, bounds, *((self.mean, self.std) if bounds == "normalized" else ())
        )


def _as_tensor(data: torch.Tensor | np.ndarray) -> torch.Tensor:
    if isinstance(data, np.ndarray) and data.dtype.kind in "uif":
        data = torch.from_numpy(np.require(data, requirements=("C", "W")))
    if not isinstance(data, torch.Tensor) or not (data.dtype == torch.uint8 or data.is_floating_point()):
        kind = getattr(data, "dtype", type(data).__name__)
        raise UsageError(f"the data is {kind}; it must be a tensor or an array of uint8 or floats")
    return data.detach()


def _check_layout(layout: str) -> None:
    if not isinstance(layout, str) or sorted(layout) not in (sorted(_INSIDE), sorted(_INSIDE[1:])):
        raise UsageError(f"layout is {layout!r}; it must name T, H, W and C once each, with B for a batch")


def _sizes(shape: Sequence[int], layout: str) -> dict[str, int]:
    _check_layout(layout)
    if len(shape) != len(layout):
        raise UsageError(f"layout {layout!r} names {len(layout)} axes, but the shape is {list(shape)}")
    sizes = dict(zip(layout, shape, strict=True))
    if sizes["C"] not in (1, 3):
        raise UsageError(f"shape {list(shape)} has {sizes['C']} channels under layout {layout!r}, not 1 or 3")
    if 0 in shape:
        raise UsageError(f"shape {list(shape)} holds no pixels")
    return sizes


def _timing(
    fps: float | None, timestamps: Sequence[float] | None, count: int
) -> tuple[float | None, tuple[float, ...] | None]:
    if fps is not None:
        fps = float(fps)
        if not (isfinite(fps) and fps > 0):
            raise UsageError(f"fps is {fps}; it must be above 0")
    if timestamps is None:
        return fps, None if fps is None else tuple(index / fps for index in range(count))
    times = tuple(map(float, timestamps))
    if len(times) != count:
        raise UsageError(f"there are {len(times)} timestamps for {count} frames")
    if not all(map(isfinite, times)) or any(later < earlier for earlier, later in pairwise(times)):
        raise UsageError("timestamps must be finite and must not decrease")
    if fps is None and times[-1] > times[0]:
        fps = (count - 1) / (times[-1] - times[0])
    return fps, times


def _rearrange(tensor: torch.Tensor, source: str, target: str) -> torch.Tensor:
    if "B" not in source:
        tensor, source = tensor[None], "B" + source
    arranged = tensor.permute([source.index(axis) for axis in (target if "B" in target else "B" + target)])
    return arranged if "B" in target else arranged[0]


def _to_images(array: np.ndarray) -> Any:
    if array.ndim > 3:
        return [_to_images(part) for part in array]
    return Image.fromarray(array[..., 0] if array.shape[-1] == 1 else array)
