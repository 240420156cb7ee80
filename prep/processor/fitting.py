"""Images and videos to uint8 pixels, through the code that a build uses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import ceil, isfinite
from os import PathLike
from typing import Any

import numpy as np
import torch

from prep.errors import MediaError, UsageError
from prep.pixels.stills import fit_image
from prep.processor.batches import Decoded, as_picture, is_encoded
from prep.processor.view import View, central, choose_places, resized
from prep.recipe import Recipe
from prep.values import Span
from prep.video.extract import as_rgb, extract_clips
from prep.video.sampling import choose_frames


def fit_images(images: list[Any], recipe: Recipe, view: View | None = None) -> np.ndarray:
    """[B, S, S, 3]"""
    view = view or View()
    _, stored = view.recipes(recipe)
    pixels = np.empty((len(images), recipe.size, recipe.size, 3), np.uint8)
    for position, image in enumerate(images):
        with _naming(image, f"images[{position}]"):
            if is_encoded(image):
                picture = _decode(image, Span(), stored, 1, None)[0]
            else:
                picture = fit_image(as_picture(image), stored)
        pixels[position] = _crop(picture[None], recipe.size, view)[0]
    return pixels


def fit_videos(
    videos: list[Any], spans: Sequence[Any] | None, recipe: Recipe, seed: int | None, view: View | None = None
) -> np.ndarray:
    """[B, T, S, S, 3]: what a loader's evaluation would take of the frames that a build would store."""
    if spans is not None and len(spans) != len(videos):
        raise UsageError(f"spans needs one (start, end) pair for each video: {len(videos)}, not {len(spans)}")
    view, count = view or View(), recipe.frame_count
    stored, _ = view.recipes(recipe)
    pixels = np.empty((len(videos), count, recipe.size, recipe.size, 3), np.uint8)
    for position, video in enumerate(videos):
        key = "" if seed is None else f"{seed}-{position}"
        times = None if spans is None else spans[position]
        with _naming(video, f"videos[{position}]"):
            if is_encoded(video):
                frames = _decode(video, _span(times, key), stored, count, view.fps)
            elif times is not None:
                raise UsageError("a span needs a file; slice frames that are in memory")
            else:
                frames = _choose(video, key, stored, count, view.fps)
        pixels[position] = _crop(frames, recipe.size, view)
    return pixels


def _crop(frames: np.ndarray, size: int, view: View) -> np.ndarray:
    side = min(frames.shape[1:3]) if view.resizes else size
    top, left = (central(length, side) for length in frames.shape[1:3])
    frames = frames[:, top : top + side, left : left + side]
    if side == size:
        return frames
    return resized(torch.from_numpy(frames.copy()).permute(0, 3, 1, 2), size).permute(0, 2, 3, 1).numpy()


def _span(times: Any, key: str) -> Span:
    try:
        start, end = (
            None if time is None else float(time) for time in ((None, None) if times is None else times)
        )
    except (TypeError, ValueError):
        raise UsageError(f"its span is {times!r}; it must be a (start, end) pair of seconds") from None
    first = start or 0.0
    if not (isfinite(first) and first >= 0 and (end is None or (isfinite(end) and end > first))):
        raise UsageError(f"its span is {times!r}; it must start at 0 or later, and end after it starts")
    return Span(start, end, key)


def _decode(file: Any, span: Span, recipe: Recipe, count: int, fps: float | None) -> np.ndarray:
    if isinstance(file, str) and "://" in file:
        raise UsageError("a URL is not fetched; give its bytes, or a file from fsspec.open")
    places = partial(choose_places, recipe, count=count, fps=fps)
    [(_, clip)] = extract_clips(file, [span], recipe, threads=torch.get_num_threads(), narrow=places)
    if isinstance(clip, MediaError):
        raise clip
    if clip.footage:
        return np.stack(list(map(as_rgb, clip.footage)))
    return clip.pixels[places(clip.timestamps, clip.fps)]


def _choose(video: Decoded, key: str, recipe: Recipe, count: int, fps: float | None) -> np.ndarray:
    """Without the video's own rate, there is no window to take, and frames are spread over all of it."""
    length, rate = len(video.frames), video.fps or recipe.store_fps
    if length == 0:
        raise UsageError("it has no frames")
    if recipe.stores_clips:
        step = max(1.0, rate / recipe.store_fps)
        stored = [int(number * step + 1e-9) for number in range(ceil(length / step - 1e-9))]
    else:
        stored = choose_frames(length, recipe, fps=video.fps, key=key)
    places = choose_places(recipe, [index / rate for index in stored], rate, count, video.fps and fps)
    chosen = [stored[place] for place in places]
    fitted = {index: fit_image(as_picture(video.frames[index]), recipe) for index in set(chosen)}
    if len({frame.shape for frame in fitted.values()}) > 1:
        raise UsageError("its frames differ in aspect, which resize 'keep' cannot give one crop")
    return np.stack([fitted[index] for index in chosen])


@contextmanager
def _naming(item: Any, place: str) -> Iterator[None]:
    name = item if isinstance(item, str | PathLike) else place
    try:
        yield
    except MediaError as error:
        raise MediaError(error.reason, f"{name}: {error.message}") from None
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None
