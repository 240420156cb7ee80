"""Times count as a player's do, also where the picture starts after the sound."""

import numpy as np
import pytest

from prep import Recipe, VideoReader
from prep.errors import Reason
from prep.values import Span
from prep.video.cutting import cut_spans
from prep.video.extract import extract_clips
from tests.media import read_number, write_video
from tests.references import ffmpeg

FPS, SIZE, LATE = 10, 48, 2
KINDS = {
    "late.mp4": ["-c:a", "aac"],
    "late.mkv": ["-c:a", "pcm_s16le"],
    "late.ts": ["-c:a", "mp2", "-ar", "32000"],
    "offset.mkv": ["-c:a", "pcm_s16le", "-output_ts_offset", "100"],
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """30 s of pictures from 2 s on. The sound begins at once, and its level is a hundredth of the time."""
    folder = tmp_path_factory.mktemp("clock")
    silent = write_video(folder / "silent.mp4", 30 * FPS, fps=FPS, size=(SIZE, SIZE))
    inputs = "-itsoffset", LATE, "-i", silent, "-f", "lavfi", "-i", "aevalsrc=t/100:d=32:s=8000"
    ffmpeg(*inputs, *(word for name in KINDS for word in ("-c:v", "copy", *KINDS[name], folder / name)))
    return folder


def clips(path, *spans, **settings):
    return [clip for _, clip in sorted(extract_clips(path, spans, Recipe(size=SIZE, **settings)))]


def numbers(clip):
    return list(map(read_number, clip.pixels))


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("start", [3.05, 26.05])
def test_a_span_has_the_frames_that_ffmpeg_seeks_to(files, name, start):
    output = "-ss", start, "-frames:v", 4, "-vsync", 0, "-f", "rawvideo", "-pix_fmt", "rgb24", "-"
    shown = ffmpeg("-i", files / name, "-map", "0:a", "-f", "null", "-t", 1, "-", "-map", "0:v", *output)
    following = list(map(read_number, np.frombuffer(shown, np.uint8).reshape(4, SIZE, SIZE, 3)))
    (clip,) = clips(files / name, Span(start + 0.05, start + 0.45), frames=4)
    assert numbers(clip) == list(clip.frame_indices) == following
    assert (clip.start, clip.end) == pytest.approx((start + 0.05, start + 0.45))
    with VideoReader(files / name) as reader:
        assert list(map(read_number, reader.read_frames_at([0, *clip.timestamps]))) == [0, *following]
        assert reader.timestamps[following].tolist() == pytest.approx(clip.timestamps)


def test_the_spans_of_released_plans_count_from_the_first_picture(files):
    spans = [Span(start, start + 1, from_first_picture=old) for start in (3, 26) for old in (True, False)]
    found = clips(files / "late.mkv", *spans, frames=2)
    assert list(map(numbers, found)) == [[32, 37], [12, 17], [262, 267], [242, 247]]
    assert [clip.timestamps for clip in found] == [(3.2, 3.7)] * 2 + [(26.2, 26.7)] * 2


def test_a_span_keeps_to_where_there_are_pictures(files):
    spans = Span(), Span(1, 3), Span(31, 32), Span(0, 2)
    whole, early, last, before = clips(files / "late.mkv", *spans, frames=2)
    assert (whole.start, whole.end, numbers(whole)) == (2, 32, [75, 225])
    assert (early.start, early.end, numbers(early)) == (2, 3, [2, 7])
    assert numbers(last) == [292, 297]
    assert (before.reason, "first picture, at 2.000 s" in before.message) == (Reason.SPAN_OUTSIDE, True)


@pytest.mark.parametrize(("old", "first"), [(False, LATE), (True, 0)])
def test_clips_are_cut_on_the_clock_of_their_span(files, old, first):
    (pieces,) = cut_spans(files / "late.mkv", [Span(from_first_picture=old)], Recipe(cut="window", window=10))
    assert [piece[:2] for piece in pieces] == [(first + n, first + n + 10) for n in (0, 10, 20)]
    assert [numbers(clip) for clip in clips(files / "late.mkv", *pieces, frames=1)] == [[50], [150], [250]]


@pytest.mark.parametrize("name", ["late.mkv", "offset.mkv"])
def test_the_sound_is_that_of_the_span(files, name):
    for span, first in ((Span(0, 3), 2), (Span(2.5, 3.5), 2.5), (Span(26, 27), 26)):
        (clip,) = clips(files / name, span, storage="mp4", audio=True)
        assert clip.sound.samples[0] * 100 == pytest.approx(first + np.arange(8000) / 8000, abs=0.01)
