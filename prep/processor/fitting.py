"""Images and videos to uint8 pixels, through the code that a build uses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import isfinite
from os import PathLike
from typing import Any

import numpy as np
import torch

from prep.errors import MediaError, UsageError
from prep.pixels.stills import fit_image
from prep.processor.batches import Decoded, as_picture, is_encoded
from prep.recipe import Recipe
from prep.values import Span
from prep.video.extract import extract_clips
from prep.video.sampling import choose_frames


def fit_images(images: list[Any], recipe: Recipe) -> np.ndarray:
    """[B, S, S, 3]"""
    one_frame = recipe.replace(frames=1)
    pixels = np.empty((len(images), recipe.size, recipe.size, 3), np.uint8)
    for position, image in enumerate(images):
        with _naming(image, f"images[{position}]"):
            if is_encoded(image):
                pixels[position] = _decode(image, Span(), one_frame)[0]
            else:
                pixels[position] = fit_image(as_picture(image), recipe)
    return pixels


def fit_videos(
    videos: list[Any], spans: Sequence[Any] | None, recipe: Recipe, seed: int | None
) -> np.ndarray:
    """[B, T, S, S, 3]"""
    if spans is not None and len(spans) != len(videos):
        raise UsageError(f"spans needs one (start, end) pair for each video: {len(videos)}, not {len(spans)}")
    count = recipe.frames or 8
    recipe = recipe.replace(frames=count)
    pixels = np.empty((len(videos), count, recipe.size, recipe.size, 3), np.uint8)
    for position, video in enumerate(videos):
        key = "" if seed is None else f"{seed}-{position}"
        with _naming(video, f"videos[{position}]"):
            if is_encoded(video):
                pixels[position] = _decode(
                    video, _span(None if spans is None else spans[position], key), recipe
                )
            elif spans is not None and spans[position] is not None:
                raise UsageError("a span needs a file; slice frames that are in memory")
            else:
                pixels[position] = _choose(video, recipe, key)
    return pixels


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


def _decode(file: Any, span: Span, recipe: Recipe) -> np.ndarray:
    if isinstance(file, str) and "://" in file:
        raise UsageError("a URL is not fetched; give its bytes, or a file from fsspec.open")
    [(_, clip)] = extract_clips(file, [span], recipe, threads=torch.get_num_threads())
    if isinstance(clip, MediaError):
        raise clip
    return clip.pixels


def _choose(video: Decoded, recipe: Recipe, key: str) -> np.ndarray:
    if len(video.frames) == 0:
        raise UsageError("it has no frames")
    chosen = choose_frames(len(video.frames), recipe, fps=video.fps, key=key)
    fitted = {index: fit_image(as_picture(video.frames[index]), recipe) for index in set(chosen)}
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
