"""Seeded videos of many shapes, whose frames say which they are."""

import random
from fractions import Fraction
from io import BytesIO
from itertools import accumulate

import pytest

from prep import Recipe, VideoReader
from prep.values import Span
from prep.video.decode.packets import plan
from prep.video.extract import extract_clips
from prep.video.media_file import MediaFile
from prep.video.video import OpenVideo
from tests.media import read_number, write_video

CONTAINERS = {
    "libx264": ["mp4", "mkv", "ts", "mov", "flv", "avi"],
    "libx265": ["mp4", "mkv", "ts"],
    "mpeg4": ["mp4", "avi", "mkv"],
    "mpeg2video": ["ts", "mkv"],
    "libvpx-vp9": ["webm", "mp4"],
}


def random_video(folder, seed):
    """The path, and each frame's time in seconds."""
    rng = random.Random(seed)
    codec = rng.choice(["libx264", "libx264", "libx265", *CONTAINERS])
    container = rng.choice(CONTAINERS[codec])
    gop, bframes, is_open = rng.choice([1, 5, 12, 30, 250]), rng.choice([0, 1, 3, 7]), rng.randint(0, 1)
    shape = f"keyint={gop}:min-keyint={gop}:bframes={bframes}:open-gop={is_open}:b-adapt=0:scenecut=0"
    shape += f":ref={rng.randint(1, 5)}"
    layers = rng.choice([0, 2, 3]) if bframes > 1 and gop > bframes + 1 else 0
    layers = 3 if layers and bframes > 3 else layers  # else x265 writes times that no muxer takes
    options = {
        "libx264": {"x264-params": f"{shape}:b-pyramid={rng.choice(['none', 'strict', 'normal'])}"},
        "libx265": {"x265-params": f"{shape}:temporal-layers={layers}:log-level=none:pools=none"},
        "libvpx-vp9": {"g": str(gop), "auto-alt-ref": "1", "lag-in-frames": "16", "cpu-used": "5"},
    }.get(codec, {"g": str(gop), "bf": str(min(bframes, 2)), "b": "600k"})
    count = rng.randint(20, 70)
    variable = container != "avi" and codec in ("libx264", "libvpx-vp9", "mpeg4") and rng.random() < 0.4
    steps = [rng.choice([1, 1, 2, 5]) if variable else 1 for _ in range(count - 1)]
    ticks = list(accumulate(steps, initial=0 if container == "avi" else rng.choice([0, 0, 7, 250])))
    path = write_video(folder / f"{seed}.{container}", fps=25, codec=codec, options=options, ticks=ticks)
    return path, [Fraction(tick - ticks[0], 25) for tick in ticks]


@pytest.mark.parametrize("seed", range(80))
def test_any_request_gives_the_frames_asked_for(tmp_path, seed):
    (path, times), rng = random_video(tmp_path, seed), random.Random(seed)
    with VideoReader(path, mode="stream") as reader:
        whole = reader[:]
    assert [read_number(frame) for frame in whole] == list(range(len(times)))
    for decoder in ("pyav", rng.choice(["torchcodec", "vali"])):
        with VideoReader(path, decoder=decoder) as reader:
            assert reader.timestamps.tolist() == pytest.approx(list(map(float, times)), abs=1e-6)
            for size in (1, 3, 8):
                wanted = rng.choices(range(len(times)), k=size)
                assert reader.read_frames(wanted).equal(whole[wanted]), (decoder, wanted)

    first, last = sorted(rng.sample(times, 2))
    [(_, clip)] = extract_clips(path, [Span(float(first), float(last))], Recipe(size=96))
    middles = [first + (last - first) * (2 * n + 1) / 16 for n in range(8)]
    expected = [sum(time <= middle for time in times) - 1 for middle in middles]
    assert list(clip.frame_indices) == [read_number(frame) for frame in clip.pixels] == expected


def test_the_plan_skips_other_gops_unwanted_b_frames_and_the_tail(tmp_path):
    options = {"x264-params": "keyint=20:bframes=3:b-adapt=0:b-pyramid=none:scenecut=0"}
    with OpenVideo(MediaFile(write_video(tmp_path / "a.mp4", 60, options=options))) as video:
        index = video.index()
    [run] = plan(index, [30])
    assert index.frame_of[run.packets].tolist() == [20, 24, 28, 32, 30]


class CountingFile(BytesIO):
    bytes_read = 0

    def read(self, size=-1):
        data = super().read(size)
        self.bytes_read += len(data)
        return data


def test_a_short_span_of_a_long_mp4_reads_little_of_it(tmp_path):
    options = {"g": "50", "preset": "ultrafast", "bf": "2", "crf": "10"}
    file = CountingFile(write_video(tmp_path / "a.mp4", 4000, fps=25, options=options).read_bytes())
    [(_, clip)] = extract_clips(file, [Span(120, 121.6)], Recipe(size=96))
    expected = list(range(3002, 3040, 5))
    assert list(clip.frame_indices) == [read_number(frame) for frame in clip.pixels] == expected
    assert file.bytes_read < len(file.getvalue()) / 5
