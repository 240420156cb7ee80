"""The clips of one piece of media, all from one pass over it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import av
import numpy as np

from prep.errors import MediaError, Reason
from prep.frames.interpolate import fill_in
from prep.pixels.geometry import Size, place
from prep.pixels.stills import read_still
from prep.recipe import Recipe
from prep.values import Clip, Span, Yuv
from prep.video.audio import read_sound
from prep.video.footage import Footage, clamp, index_for, open_footage, stretches
from prep.video.index.frame_index import FrameIndex, UntrustedIndex
from prep.video.media_file import Media, MediaFile
from prep.video.render.host import Rendered, Renderer
from prep.video.render.look import look_of
from prep.video.sampling import sample, stored_frames

Results = Iterator[tuple[int, Clip | MediaError]]
# From the times of the frames that a clip would store, and the source's rate, the places of those to decode.
Narrow = Callable[[Sequence[float], float], list[int]] | None


class _Choice(NamedTuple):
    frames: list[int]  # fewer than the recipe's when the rest are to be interpolated
    start: Fraction  # in ticks
    end: Fraction
    fps: float


def extract_clips(
    media: Media | MediaFile,
    spans: Sequence[Span],
    recipe: Recipe,
    *,
    decoder: str = "pyav",
    device: str = "cpu",
    threads: int = 1,
    narrow: Narrow = None,
) -> Results:
    """Each span's position with its clip or its error, once, as soon as it is ready."""
    pending = set(range(len(spans)))
    try:
        source = media if isinstance(media, MediaFile) else MediaFile(media)
        if source.is_still:
            still = _still(source, recipe, released=any(span.from_first_picture for span in spans))
            yield from ((position, still) for position in range(len(spans)))
            return
        with open_footage(source, decoder, device, threads, fast=recipe.decoding == "fast") as video:
            if _limits_size(recipe):
                _check_size(recipe, look_of(video.first_picture, video.pixel_aspect).size)
            for group in stretches(video, spans):
                while group := [position for position in group if position in pending]:
                    try:
                        wanted = {position: spans[position] for position in group}
                        for position, result in _stretch(source, video, wanted, recipe, device, narrow):
                            pending.remove(position)
                            yield position, result
                    except UntrustedIndex:
                        continue  # the video has made an exact index, so the spans that are left try again
    except MediaError as error:
        yield from ((position, error) for position in sorted(pending))


def _still(source: MediaFile, recipe: Recipe, released: bool) -> Clip:
    """A sample of a released plan must mend to the bytes that it had."""
    with source.file() as file:
        pixels, size = read_still(file, recipe, source.beat, always_on_white=released)
    _check_size(recipe, size)
    count = 1 if recipe.stores_clips else recipe.frames or 1
    frames = pixels[None].repeat(count, axis=0)
    return Clip(frames, (0,) * count, (0.0,) * count, (False,) * count, 0.0, 0.0, 0.0, *size)


def _stretch(
    source: MediaFile, video: Footage, spans: dict[int, Span], recipe: Recipe, device: str, narrow: Narrow
) -> Results:
    # A stream may change its size on the way, and the frames of a clip may not.
    shape = look_of(video.first_picture, video.pixel_aspect).size if recipe.resize == "keep" else None
    index = index_for(video, list(spans.values()))
    ready_after = defaultdict(list)
    users: Counter[int] = Counter()
    for position, span in spans.items():
        try:
            choice = _choose(video, index, span, recipe, narrow)
        except MediaError as error:
            yield position, error
        else:
            ready_after[choice.frames[-1]].append((position, choice))
            users.update(choice.frames)

    rendered: dict[int, Any] = {}
    render = Renderer(video, recipe, lambda displayed: place(shape or displayed, recipe))
    for frame, rendered[frame] in video.frames(index, list(users), render):
        for position, choice in ready_after.pop(frame, ()):
            pictures = [rendered[number] for number in choice.frames]
            spoiled = [picture for picture in pictures if isinstance(picture, MediaError)]
            result = spoiled[0] if spoiled else _clip(index, choice, pictures, recipe, device)
            if recipe.audio and not spoiled:
                result = _with_sound(result, source, index, choice)
            yield position, result
            users.subtract(choice.frames)
            for number in set(choice.frames):
                if not users[number]:
                    del rendered[number]


def _choose(video: Footage, index: FrameIndex, span: Span, recipe: Recipe, narrow: Narrow) -> _Choice:
    start, end = clamp(index, span)
    on_screen = index.on_screen(start, end)
    fps = index.rate(on_screen, video.declared_rate)
    _check_filter(recipe, "duration", index.to_seconds(end - start))
    _check_filter(recipe, "fps", fps)
    if recipe.stores_clips:
        frames = stored_frames(index, start, end, recipe.store_fps, fps, limited=not narrow)
        if narrow:
            frames = [frames[at] for at in narrow([index.on_clock(index.ticks[n]) for n in frames], fps)]
    elif recipe.short_clips == "interpolate" and 1 < len(on_screen) < recipe.frame_count:
        frames = list(on_screen)
    else:
        frames = sample(index, start, end, recipe, span.key)
    return _Choice(frames, start, end, fps)


def _check_filter(
    recipe: Recipe, name: Literal["duration", "resolution", "aspect", "fps"], value: float
) -> None:
    low, high = getattr(recipe, f"min_{name}"), getattr(recipe, f"max_{name}")
    if low is not None and value < low:
        raise MediaError(Reason(f"filter_{name}"), f"its {name}, {value:g}, is below min_{name}, {low:g}")
    if high is not None and value > high:
        raise MediaError(Reason(f"filter_{name}"), f"its {name}, {value:g}, is above max_{name}, {high:g}")


def _limits_size(recipe: Recipe) -> bool:
    return any((recipe.min_resolution, recipe.max_resolution, recipe.min_aspect, recipe.max_aspect))


def _check_size(recipe: Recipe, displayed: Size) -> None:
    _check_filter(recipe, "resolution", min(displayed))
    _check_filter(recipe, "aspect", displayed[0] / displayed[1])


def _clip(index: FrameIndex, choice: _Choice, pictures: list[Rendered], recipe: Recipe, device: str) -> Clip:
    pixels = [picture.pixels for picture in pictures]
    on_host = [isinstance(frame, np.ndarray | Yuv) for frame in pixels]
    times = [index.on_clock(index.ticks[frame]) for frame in choice.frames]
    places = [(position, 0.0) for position in range(len(pixels))]
    if recipe.short_clips == "interpolate" and len(pixels) < recipe.frame_count:
        real = [frame if isinstance(frame, np.ndarray) else frame.cpu().numpy() for frame in pixels]
        filled = list(fill_in(real, recipe.frame_count))
        pixels, places = [frame for frame, _, _ in filled], [(at, share) for _, at, share in filled]
    footage = []
    if recipe.stores_clips:
        footage = [
            frame if here else frame.cpu().numpy() for frame, here in zip(pixels, on_host, strict=True)
        ]
        # The measures see the frames that a dataset of sampled frames would have, so the two can be compared.
        pixels = [as_rgb(footage[(2 * n + 1) * len(footage) // 16]) for n in range(8)]
    return Clip(
        footage=tuple(footage),
        pixels=np.stack(pixels) if all(on_host) else _stack_on(device, pixels),
        frame_indices=tuple(index.first_frame + choice.frames[at] for at, _ in places),
        timestamps=tuple(times[at] + (share and share * (times[at + 1] - times[at])) for at, share in places),
        synthetic=tuple(share > 0 for _, share in places),
        start=index.on_clock(choice.start),
        end=index.on_clock(choice.end),
        fps=choice.fps,
        width=pictures[0].displayed[0],
        height=pictures[0].displayed[1],
        cpu_fallback="" if device == "cpu" else max(picture.fell_back for picture in pictures),
    )


def as_rgb(picture: Yuv | np.ndarray) -> np.ndarray:
    if not isinstance(picture, Yuv):
        return picture
    frame = av.VideoFrame.from_ndarray(picture.planes, "yuv420p")
    frame.colorspace = picture.matrix
    return frame.to_ndarray(format="rgb24", threads=1)


def _with_sound(clip: Any, source: MediaFile, index: FrameIndex, choice: _Choice) -> Clip | MediaError:
    start, end = index.to_seconds(choice.start), index.to_seconds(choice.end)
    origin = None if index.origin is None else index.to_seconds(index.origin)
    try:
        return replace(clip, sound=read_sound(source, start, end, origin, index.clock_restarts))
    except MediaError as error:
        return error


def _stack_on(device: str, frames: list[Any]) -> Any:
    import torch

    return torch.stack([torch.as_tensor(frame, device=device) for frame in frames])
