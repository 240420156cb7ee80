"""Splitting long spans into clips, by a fixed window or at scene cuts."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import pairwise
from math import ceil

import av
from av.video.reformatter import VideoReformatter

from prep.errors import MediaError, Reason
from prep.recipe import Recipe
from prep.values import Span
from prep.video.footage import Footage, clamp, index_for, open_footage, stretches
from prep.video.index.frame_index import FrameIndex, UntrustedIndex
from prep.video.media_file import Media, MediaFile

Piece = tuple[Fraction, Fraction]  # start and end, in ticks

MAX_CLIPS = 100_000  # from one span

_SMALL = 96, 54
# A scene with fewer frames and seconds than these is a flash, unless the recipe sets `min_clip`.
_FLASH_FRAMES, _FLASH_SECONDS = 5, 0.5


def cut_spans(
    media: Media | MediaFile,
    spans: Sequence[Span],
    recipe: Recipe,
    *,
    threads: int = 1,
    beat: Callable[[], None] = lambda: None,
) -> list[list[Span] | MediaError]:
    """Per span, its clips in time order, or why it has none. A still is left whole.

    `beat` is called for each frame that is decoded, so that a caller can tell a long file from a stuck one.
    """
    results: dict[int, list[Span] | MediaError] = {}
    try:
        source = media if isinstance(media, MediaFile) else MediaFile(media, beat)
        if source.is_still:
            return [[span] for span in spans]
        with open_footage(source, threads=threads) as video:
            for group in stretches(video, spans):
                while group := [position for position in group if position not in results]:
                    index = index_for(video, [spans[position] for position in group])
                    for position in group:
                        try:
                            results[position] = _cut(video, index, spans[position], recipe, source.beat)
                        except MediaError as error:
                            results[position] = error
                        except UntrustedIndex:
                            break  # the video has made an exact index, so this span tries again
    except MediaError as error:
        return [results.get(position, error) for position in range(len(spans))]
    return [results[position] for position in range(len(spans))]


def _cut(
    video: Footage, index: FrameIndex, span: Span, recipe: Recipe, beat: Callable[[], None]
) -> list[Span]:
    start, end = clamp(index, span)
    shortest = index.to_ticks(recipe.min_clip or 0)
    if recipe.window is not None:
        window = index.to_ticks(recipe.window)
        pieces = _windows((start, end), window, index.to_ticks(recipe.stride or recipe.window), shortest)
    else:
        cuts = _scene_cuts(video, index, index.on_screen(start, end), recipe.scene_threshold, beat)
        pieces = list(pairwise([start, *cuts, end]))
        if recipe.min_clip is None:
            # A flash looks like a scene of a few frames. A span with no longer scene is kept whole.
            least = index.to_ticks(_FLASH_SECONDS)
            scenes = [
                (a, b) for a, b in pieces if b - a >= least or len(index.on_screen(a, b)) >= _FLASH_FRAMES
            ]
            pieces = scenes or [(start, end)]
    if recipe.max_clip is not None:
        longest = index.to_ticks(recipe.max_clip)
        _check_count(sum(ceil((b - a) / longest) for a, b in pieces))
        pieces = [part for piece in pieces for part in _equal_parts(piece, longest)]
    clips = [
        span._replace(start=index.on_clock(a), end=index.on_clock(b)) for a, b in pieces if b - a >= shortest
    ]
    if not clips:
        raise MediaError(
            Reason.FILTER_DURATION, f"no part of it is as long as min_clip, {recipe.min_clip:g} s"
        )
    return clips


def _check_count(clips: int) -> None:
    if clips > MAX_CLIPS:
        message = f"it would be cut into {clips:,} clips, and the limit is {MAX_CLIPS:,}"
        raise MediaError(Reason.TOO_LARGE, f"{message}; use a longer stride, window or max_clip")


def _windows(span: Piece, window: Fraction, stride: Fraction, shortest: Fraction) -> list[Piece]:
    """Whole windows. What is left over is a clip if `min_clip` is set, or if no window fits."""
    start, end = span
    whole = max(0, (end - start - window) // stride + 1)
    _check_count(whole)
    pieces = [(start + stride * number, start + stride * number + window) for number in range(whole)]
    rest = start + stride * whole
    if not pieces or (shortest and rest < end and pieces[-1][1] < end):
        pieces.append((rest, end))
    return pieces


def _equal_parts(piece: Piece, longest: Fraction) -> list[Piece]:
    start, end = piece
    count = ceil((end - start) / longest)
    return list(pairwise(start + (end - start) * number / count for number in range(count + 1)))


def _scene_cuts(
    video: Footage, index: FrameIndex, frames: range, threshold: float, beat: Callable[[], None]
) -> list[Fraction]:
    """When each new scene starts, by FFmpeg's scdet on small frames. Damaged frames are passed over."""
    scaler, graph = VideoReformatter(), av.filter.Graph()
    graph.threads = 1
    source = graph.add_buffer(width=_SMALL[0], height=_SMALL[1], format="rgb24", time_base=Fraction(1))
    graph.link_nodes(source, graph.add("scdet", threshold="100"), graph.add("buffersink")).configure()

    def shrink(picture: av.VideoFrame) -> av.VideoFrame:
        try:
            small = scaler.reformat(picture, *_SMALL, "rgb24", interpolation="AREA", threads=1)
        except av.FFmpegError as error:
            raise MediaError(
                Reason.UNSUPPORTED, f"its pictures cannot be made RGB: {error.strerror}"
            ) from None
        return av.VideoFrame.from_ndarray(small.to_ndarray(), "rgb24")  # without the source's colour tags

    cuts = []
    for frame, small in video.frames(index, frames, shrink):
        beat()
        if not isinstance(small, MediaError):
            graph.vpush(small)
            if float(graph.vpull().metadata["lavfi.scd.score"]) >= threshold:
                cuts.append(Fraction(int(index.ticks[frame])))
    return cuts
