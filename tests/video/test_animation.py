"""Animated WebP, PNG and AVIF files are videos."""

import random
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from prep import MediaError, Recipe, VideoClips, VideoReader
from prep.values import Clip, Span
from prep.video.cutting import cut_spans
from prep.video.extract import extract_clips
from tests.media import mutated, paint, read_number

KINDS = ["WEBP", "PNG", "AVIF"]


def animation(kind, durations, **options):
    count = len(durations) + options.get("default_image", 0)
    first, *rest = (Image.fromarray(paint(number, 64, 48)) for number in range(count))
    first.save(
        file := BytesIO(), kind, save_all=True, append_images=rest, duration=durations, speed=10, **options
    )
    return file.getvalue()


def clip_of(data, *span):
    [(_, clip)] = extract_clips(data, [Span(*span)], Recipe(size=48, frames=4))
    return clip


def numbers(frames):
    return [read_number(frame) for frame in frames]


@pytest.mark.parametrize("kind", KINDS)
def test_frames_are_taken_by_their_real_durations(kind, tmp_path):
    data = animation(kind, [100, 100, 1000, 300, 500])
    clip = clip_of(data)
    assert numbers(clip.pixels) == list(clip.frame_indices) == [2, 2, 3, 4]
    assert (clip.timestamps, clip.end, clip.width, clip.height) == ((0.2, 0.2, 1.2, 1.5), 2, 64, 48)
    assert numbers(clip_of(data, 0, 0.2).pixels) == [0, 0, 1, 1]
    assert clip_of(data, 5, 6).reason == "span_outside"
    assert cut_spans(data, [Span()], Recipe(cut="window", window=1)) == [[Span(0, 1), Span(1, 2)]]
    with VideoReader(data, mode="seek", decoder="torchcodec") as reader:
        assert numbers(reader[[4, 0, 3, 1]]) == [4, 0, 3, 1]
    (tmp_path / "a").write_bytes(data)
    assert numbers(VideoClips([tmp_path / "a"], 2, 2).get_clip(1)[0]) == [2, 3]


def test_a_pngs_picture_for_old_viewers_is_no_frame_and_no_duration_means_a_tenth():
    clip = clip_of(animation("PNG", [0, 0], default_image=True))
    assert (numbers(clip.pixels), clip.end) == ([1, 1, 2, 2], 0.2)


@pytest.mark.parametrize("kind", KINDS)
def test_transparency_is_white_and_one_frame_is_a_still(kind):
    first, second = (Image.new("RGBA", (16, 16), (0, 0, 0, alpha)) for alpha in (255, 0))
    first.save(file := BytesIO(), kind, save_all=True, append_images=[second], duration=100)
    assert np.abs(clip_of(file.getvalue()).pixels.mean((1, 2, 3)) - [0, 0, 255, 255]).max() < 3
    assert clip_of(animation(kind, [100]), 5, 6).end == 0


def test_a_header_with_absurdly_many_frames_is_refused():
    data = bytearray(animation("PNG", [100, 100]))
    at = data.index(b"acTL")
    data[at + 4 : at + 8] = (10**9).to_bytes(4)
    data[at + 12 : at + 16] = zlib.crc32(data[at : at + 12]).to_bytes(4)
    error = clip_of(bytes(data))
    assert (error.reason, "1,000,000,000 frames" in error.message) == ("too_large", True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_or_mutated_animation_gives_frames_or_a_named_rejection(kind):
    data, rng = animation(kind, [100] * 3), random.Random(kind)
    assert clip_of(data[: len(data) * 5 // 6]).reason in ("truncated", "damaged")
    assert {type(clip_of(mutated(data, rng))) for _ in range(40)} <= {Clip, MediaError}
