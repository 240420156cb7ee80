import pytest

from prep import Recipe
from prep.values import Span
from prep.video.cutting import cut_spans
from prep.video.extract import extract_clips
from tests.media import read_number, write_video
from tests.references import ffmpeg


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Four seconds at 20 fps, with a keyframe every 30 frames and a P-frame every third."""
    options = {"x264-params": "keyint=30:bframes=2:b-adapt=0:b-pyramid=none:scenecut=0"}
    return write_video(tmp_path_factory.mktemp("sampling") / "a.mp4", 80, fps=20, options=options)


def clip_of(video, start=None, end=None, key="", **settings):
    [(_, clip)] = extract_clips(video, [Span(start, end, key)], Recipe(size=96, frames=4, **settings))
    return clip


def numbers(video, *span, **settings):
    clip = clip_of(video, *span, **settings)
    assert [read_number(frame) for frame in clip.pixels] == list(clip.frame_indices)
    assert clip.timestamps == pytest.approx([index / 20 for index in clip.frame_indices])
    return list(clip.frame_indices)


@pytest.mark.parametrize(
    ("span", "settings", "expected"),
    [
        ((), {}, [10, 30, 50, 70]),
        ((1, 2), {}, [22, 27, 32, 37]),
        ((1, 1.1), {}, [20, 20, 21, 21]),
        ((3, 4.4), {}, [62, 67, 72, 77]),
        ((), {"sampling": "fps", "fps": 5}, [34, 38, 42, 46]),
        ((1, 2), {"sampling": "fps", "fps": 1}, [22, 27, 32, 37]),
        ((), {"sampling": "keyframes"}, [0, 30, 60, 60]),
    ],
)
def test_modes_take_the_documented_frames(video, span, settings, expected):
    assert numbers(video, *span, **settings) == expected


def test_cheapest_takes_keyframes_or_else_the_first_reference_frame(video):
    assert numbers(video, sampling="cheapest") == [0, 30, 42, 60]


def test_keyframes_is_cheapest_in_a_span_without_one(video):
    assert numbers(video, 0.2, 1.4, sampling="keyframes") == numbers(video, 0.2, 1.4, sampling="cheapest")


def test_random_takes_one_frame_a_segment_by_seed_and_key(video):
    draws = [numbers(video, None, None, key, sampling="random", seed=seed) for key in "ab" for seed in (0, 1)]
    assert all([frame // 20 for frame in draw] == [0, 1, 2, 3] for draw in draws)
    assert len(set(map(tuple, draws))) == 4
    assert numbers(video, None, None, "a", sampling="random") == draws[0]


def test_spans_of_one_pass_succeed_and_fail_on_their_own(video):
    spans = [Span(2, 3), Span(9, 10), Span(0, 1), Span(3, 9), Span(0.5, 2.5)]
    results = dict(extract_clips(video, spans, Recipe(size=96, frames=2)))
    assert [results[n].reason for n in (1, 3)] == ["span_outside"] * 2
    found = [[read_number(frame) for frame in results[n].pixels] for n in (0, 2, 4)]
    assert found == [[45, 55], [5, 15], [20, 40]]


def test_a_short_clip_can_be_interpolated(video):
    clip = clip_of(video, 1, 1.1, short_clips="interpolate")
    assert clip.synthetic == (False, True, True, False)
    assert clip.timestamps == pytest.approx([1, 1 + 1 / 60, 1 + 2 / 60, 1.05])
    assert [read_number(clip.pixels[n]) for n in (0, 3)] == [20, 21]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"min_duration": 5}, "filter_duration"),
        ({"max_resolution": 90}, "filter_resolution"),
        ({"min_aspect": 1.5}, "filter_aspect"),
        ({"min_fps": 24}, "filter_fps"),
    ],
)
def test_each_filter_has_its_reason(video, settings, reason):
    assert clip_of(video, **settings).reason == reason


def cuts(video, span=(), **settings):
    [clips] = cut_spans(video, [Span(*span)], Recipe(**settings))
    return [(clip.start, clip.end) for clip in clips]


def test_windows(video):
    assert cuts(video, cut="window", window=1.5) == [(0, 1.5), (1.5, 3)]
    assert cuts(video, cut="window", window=1.5, min_clip=1) == [(0, 1.5), (1.5, 3), (3, 4)]
    assert cuts(video, (1, 4), cut="window", window=2, stride=0.5) == [(1, 3), (1.5, 3.5), (2, 4)]
    assert cuts(video, cut="window", window=10) == [(0, 4)]


def test_scenes_with_shortest_and_longest_lengths(tmp_path):
    graph = "testsrc2=s=128x96:r=10:d=3[a];smptebars=s=128x96:r=10:d=0.5[b];color=white:s=128x96:r=10:d=1[c]"
    ffmpeg(
        "-f", "lavfi", "-i", f"{graph};[a][b][c]concat=3", "-pix_fmt", "yuv420p", path := tmp_path / "a.mp4"
    )
    assert cuts(path, cut="scenes") == [(0, 3), (3, 3.5), (3.5, 4.5)]
    assert cuts(path, cut="scenes", min_clip=1, max_clip=2) == [(0, 1.5), (1.5, 3), (3.5, 4.5)]


def test_a_flash_is_no_scene_and_each_frame_gives_a_beat(tmp_path):
    graph = "smptebars=s=64x48:r=25:d=2,drawbox=c=white:t=fill:enable='between(n,20,21)'"
    ffmpeg("-f", "lavfi", "-i", graph, "-pix_fmt", "yuv420p", path := tmp_path / "a.mp4")
    assert cuts(path, cut="scenes", min_clip=0.01) == [(0, 0.8), (0.8, 0.88), (0.88, 2)]
    assert cuts(path, cut="scenes") == [(0, 0.8), (0.88, 2)]
    assert cuts(path, (0.7, 1), cut="scenes") == [(0.7, 1)]
    beats = []
    cut_spans(path, [Span()], Recipe(cut="scenes"), beat=lambda: beats.append(1))
    assert len(beats) == 50
    # A bare stream has no times, so it is decoded once to index it, even for windows.
    ffmpeg("-i", path, "-c", "copy", bare := tmp_path / "a.h264")
    cut_spans(bare, [Span()], Recipe(cut="window", window=1), beat=lambda: beats.append(1))
    assert len(beats) >= 100


@pytest.mark.parametrize("settings", [{"window": 1, "stride": 0.001}, {"window": 500, "max_clip": 0.001}])
def test_a_span_of_too_many_clips_is_refused(tmp_path, settings):
    path = write_video(tmp_path / "a.mp4", fps=1, ticks=[0, 1, 200, 201], options={"bf": "0"})
    [error] = cut_spans(path, [Span()], Recipe(cut="window", **settings))
    assert (error.reason, "the limit is 100,000" in error.message) == ("too_large", True)


def test_real_cuts_are_those_of_the_ffmpeg_command(corpus):
    path = corpus / "clips/bikes_cuts.mp4"
    log = ffmpeg(
        "-i", path, "-vf", "select=gt(scene\\,0.25),metadata=print:file=-", "-f", "null", "-"
    ).decode()
    expected = [float(line.rpartition(":")[2]) for line in log.splitlines() if "pts_time" in line]
    assert len(expected) > 2
    assert [start for start, _ in cuts(path, cut="scenes", min_clip=0.1)[1:]] == pytest.approx(expected)
    assert len(cuts(corpus / "clips/coffee_720p.mp4", cut="scenes")) == 1
