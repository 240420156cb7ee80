"""`decoding = "fast"` is FFmpeg's decoding without the loop filter, however the frames are reached."""

import numpy as np
import pytest

from prep import Recipe
from prep.values import Span
from prep.video.extract import extract_clips
from tests.media import read_number, write_video
from tests.references import ffmpeg


def pixels(path, decoding, **options):
    [(_, clip)] = extract_clips(path, [Span()], Recipe(size=48, decoding=decoding), **options)
    assert [read_number(frame) for frame in clip.pixels] == list(range(1, 24, 3))
    return clip.pixels


@pytest.mark.parametrize("suffix", ["mp4", "avi"])
def test_fast_frames_are_ffmpegs_without_its_loop_filter(tmp_path, suffix, fallbacks):
    options = {"x264-params": "keyint=12:bframes=2:b-adapt=0:qp=35"}
    path = write_video(tmp_path / f"a.{suffix}", 24, size=(128, 96), options=options)
    lossless = "-vsync", 0, "-c:v", "libx264", "-qp", 0, "-preset", "ultrafast", tmp_path / "expected.mp4"
    ffmpeg("-skip_loop_filter", "all", "-i", path, "-vf", "setpts=N/24/TB", *lossless)
    expected = pixels(tmp_path / "expected.mp4", "exact")
    assert np.array_equal(pixels(path, "fast"), expected)
    assert bool(fallbacks) == (suffix == "avi")
    assert np.array_equal(pixels(path, "fast", threads=2), expected)
    assert not np.array_equal(exact := pixels(path, "exact"), expected)
    assert np.array_equal(pixels(path, "fast", decoder="torchcodec"), exact)
