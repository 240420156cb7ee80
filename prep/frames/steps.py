"""The steps that `Frames.finalize` can run."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from prep.errors import UsageError
from prep.frames.interpolate import between
from prep.frames.value_range import ValueRange

Model = Callable[[torch.Tensor, torch.Tensor, float], torch.Tensor]
_MAX_EXP = 8


class TimedClips(NamedTuple):
    clips: torch.Tensor  # [B, T, H, W, C]
    timestamps: tuple[float, ...] | None
    synthetic: tuple[bool, ...]
    fps_multiplier: int = 1


def run_step(name: str, options: dict[str, Any], video: TimedClips, values: ValueRange) -> TimedClips:
    try:
        if name != "interpolate":
            raise UsageError("the only step that prep has is 'interpolate'")
        if unknown := sorted(options.keys() - {"exp", "model"}):
            raise UsageError(f"it takes exp and model, not {', '.join(unknown)}")
        return _interpolate(video, values, **options)
    except UsageError as error:
        raise UsageError(f"cannot run step {name!r}: {error}") from None


def _interpolate(
    video: TimedClips, values: ValueRange, exp: int = 1, model: Model | None = None
) -> TimedClips:
    if not isinstance(exp, int) or not 0 <= exp <= _MAX_EXP:
        raise UsageError(f"exp is {exp!r}; it must be a whole number from 0 to {_MAX_EXP}")
    if model is not None and not callable(model):
        raise UsageError(f"model is {model!r}; it must be a callable that takes two frames and a time")
    if exp == 0:
        return video
    if video.clips.shape[1] < 2:
        raise UsageError("it needs at least two frames")

    factor = 2**exp
    times = [step / factor for step in range(1, factor)]
    # The given frames stay as they are. The last has none after it and is held, which keeps the duration.
    clips = video.clips.repeat_interleave(factor, dim=1)
    for clip, longer in zip(video.clips, clips, strict=True):
        for index, (first, second) in enumerate(pairwise(map(values.to_unit, clip))):
            made = _built_in(first, second, times) if model is None else _learned(model, first, second, times)
            longer[index * factor + 1 : (index + 1) * factor] = values.from_unit(made)

    synthetic = tuple(made or step > 0 for made in video.synthetic for step in range(factor))
    timestamps = video.timestamps
    if timestamps is not None:
        spans = pairwise([*timestamps, 2 * timestamps[-1] - timestamps[-2]])
        timestamps = tuple(start + (end - start) * time for start, end in spans for time in (0, *times))
    return TimedClips(clips, timestamps, synthetic, video.fps_multiplier * factor)


def _built_in(first: torch.Tensor, second: torch.Tensor, times: list[float]) -> torch.Tensor:
    return torch.from_numpy(between(first.cpu().numpy(), second.cpu().numpy(), times)).to(first.device)


@torch.no_grad()
def _learned(model: Model, first: torch.Tensor, second: torch.Tensor, times: list[float]) -> torch.Tensor:
    first, second = (frame.permute(2, 0, 1)[None].contiguous() for frame in (first, second))
    made = [model(first, second, time) for time in times]
    for frame in made:
        if not isinstance(frame, torch.Tensor) or frame.shape != first.shape or not frame.is_floating_point():
            got = (
                f"{frame.dtype} {list(frame.shape)}"
                if isinstance(frame, torch.Tensor)
                else type(frame).__name__
            )
            raise UsageError(f"the model returned {got}; it must return a float tensor {list(first.shape)}")
    return torch.cat(made).to(first).clamp(0, 1).permute(0, 2, 3, 1)
