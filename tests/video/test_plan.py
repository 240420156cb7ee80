"""The packet plan, on seeded videos whose frames say which they are, and on synthetic indexes."""

import random
import re
import subprocess
from fractions import Fraction
from io import BytesIO
from itertools import accumulate

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prep import Recipe, VideoReader
from prep.values import Span
from prep.video.decode.plan import plan
from prep.video.extract import extract_clips
from prep.video.index.frame_index import FOREVER, FrameIndex, entries_of
from prep.video.media_file import MediaFile
from prep.video.video import OpenVideo
from tests.media import read_number, rewrite_packets, write_video
from tests.references import ffmpeg
from tests.video.pictures import decode, plain_checksums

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
    pyramid, quick = (
        rng.choice(["none", "strict", "normal"]),
        "pools=none:frame-threads=1:rd=1:subme=0:ctu=16",
    )
    options = {
        "libx264": {"x264-params": f"{shape}:b-pyramid={pyramid}:subme=1:me=dia"},
        "libx265": {"x265-params": f"{shape}:temporal-layers={layers}:log-level=none:{quick}"},
        "libvpx-vp9": {"g": str(gop), "auto-alt-ref": "1", "lag-in-frames": "16", "cpu-used": "5"},
    }.get(codec, {"g": str(gop), "bf": str(min(bframes, 2)), "b": "600k"})
    count = rng.randint(20, 70)
    variable = container != "avi" and codec in ("libx264", "libvpx-vp9", "mpeg4") and rng.random() < 0.4
    steps = [rng.choice([1, 1, 2, 5]) if variable else 1 for _ in range(count - 1)]
    ticks = list(accumulate(steps, initial=0 if container == "avi" else rng.choice([0, 0, 7, 250])))
    path = write_video(
        folder / f"{seed}.{container}", fps=25, size=(64, 48), codec=codec, options=options, ticks=ticks
    )
    return path, [Fraction(tick - ticks[0], 25) for tick in ticks]


def has_false_times(path):
    """AVI stores no showing times, so its B-frames can be placed only by decoding them."""
    with av.open(path) as container:
        return path.suffix == ".avi" and any(frame.pict_type == 3 for frame in container.decode(video=0))


@pytest.mark.parametrize("seed", range(80))
def test_any_request_gives_the_frames_asked_for(tmp_path, seed, fallbacks):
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
    [(_, clip)] = extract_clips(path, [Span(float(first), float(last))], Recipe(size=48))
    middles = [first + (last - first) * (2 * n + 1) / 16 for n in range(8)]
    expected = [sum(time <= middle for time in times) - 1 for middle in middles]
    assert list(clip.frame_indices) == [read_number(frame) for frame in clip.pixels] == expected
    assert bool(fallbacks) == has_false_times(path)


def test_the_plan_skips_other_gops_unwanted_b_frames_and_the_tail(tmp_path):
    options = {"x264-params": "keyint=20:bframes=3:b-adapt=0:b-pyramid=none:scenecut=0"}
    with OpenVideo(MediaFile(write_video(tmp_path / "a.mp4", 60, options=options))) as video:
        index = video.index()
    [run] = plan(index, [30])
    assert index.frame_of[run.packets].tolist() == [20, 24, 28, 32, 30]


def test_hevc_frames_that_nothing_refers_to_are_skipped_though_marked_as_references(tmp_path, fallbacks):
    def as_phones_mark_them(frame, units):
        return [b"\x02" + unit[1:] if unit[0] == 0 else unit for unit in units]

    options = {"x265-params": "keyint=60:bframes=3:b-adapt=0:b-pyramid=0:scenecut=0:log-level=none"}
    plain = write_video(tmp_path / "plain.mp4", 13, size=(64, 48), codec="libx265", options=options)
    path = rewrite_packets(plain, tmp_path / "a.mp4", as_phones_mark_them)
    with OpenVideo(MediaFile(path)) as video:
        index = video.index()
    [run] = plan(index, [12])
    assert index.frame_of[run.packets].tolist() == [0, 4, 8, 12]
    assert read_number(VideoReader(path)[12]) == 12
    assert not fallbacks


@pytest.mark.parametrize(
    "coding",
    [
        ["libsvtav1", "-preset", 12, "-svtav1-params", "film-grain=8:lp=1"],
        ["libsvtav1", "-preset", 10, "-svtav1-params", "scm=1:lp=1"],
        ["libaom-av1", "-cpu-used", 8, "-threads", 1],
    ],
)
def test_av1_packets_that_store_no_reference_are_skipped(tmp_path, coding, fallbacks):
    path = tmp_path / "a.mp4"
    ffmpeg("-i", write_video(tmp_path / "plain.mp4", 34, size=(64, 64)), "-c:v", *coding, path)
    command = "ffmpeg", "-nostdin", "-i", path, "-c", "copy", "-bsf:v", "trace_headers", "-f", "null", "-"
    traces = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split("Packet: ")[1:]
    stored = [set(re.findall(r"refresh_frame_flags +[01]+ = (\d+)", trace)) for trace in traces]
    unused = {number for number, flags in enumerate(stored) if flags == {"0"}}
    assert unused or coding[0] == "libaom-av1"  # that encoder may keep every frame
    with OpenVideo(MediaFile(path)) as video:
        [run] = plan(video.index(), [33])
        assert run.packets == sorted(set(range(34)) - unused | {33})
        assert [decode(video, [frame])[frame] for frame in range(34)] == plain_checksums(path)
    assert not fallbacks
    # Released plans count every packet, so a segment's first frame is its cheapest, skippable or not.
    spans = [Span(0, 30 / 24, from_first_picture=released) for released in (True, False)]
    clips = dict(extract_clips(path, spans, Recipe(size=48, frames=2, sampling="cheapest")))
    assert clips[0].frame_indices == (0, 15)
    with OpenVideo(MediaFile(path)) as video:
        costs = [len(plan(video.index(), [frame])[0].packets) for frame in range(30)]
    assert costs[clips[1].frame_indices[1]] == min(costs[15:])


@st.composite
def streams(draw):
    """An index, and the packets that each packet refers to. A GOP is a keyframe, then P- and B-frames."""
    pts, entries, refers, anchor = [], [], [], None
    for is_key, b_frames in [
        (True, 0),
        *draw(st.lists(st.tuples(st.booleans(), st.integers(0, 3)), max_size=12)),
    ]:
        first = len(pts)
        pts += [first + b_frames, *range(first, first + b_frames)]
        entries += [is_key] + [False] * b_frames
        refers.append(set() if is_key else {anchor})
        for packet in range(first + 1, len(pts)):  # after a keyframe, these are an open GOP's leading frames
            refers.append({anchor, first} | ({packet - 1} if draw(st.booleans()) else set()))
        anchor = first
    users = [[user for user, used in enumerate(refers) if packet in used] for packet in range(len(pts))]
    known = draw(st.lists(st.booleans(), min_size=len(pts), max_size=len(pts)))
    last_use = np.array([max(users[n], default=n) if known[n] else FOREVER for n in range(len(pts))])
    pts, frames = np.array(pts), np.arange(len(pts))
    entry_of = entries_of(np.array(entries), pts)
    index = FrameIndex(Fraction(1), frames, len(pts), np.argsort(pts), pts, pts, last_use, entry_of, pts < 0)
    return index, refers, draw(st.lists(st.integers(0, len(pts) - 1), min_size=1, max_size=6))


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(streams())
def test_a_plan_feeds_all_that_its_frames_depend_on_and_nothing_unused(stream):
    index, refers, wanted = stream
    runs = plan(index, wanted)
    assert [frame for run in runs for frame in run.frames] == sorted(set(wanted))
    assert len({run.packets[0] for run in runs}) == len(runs)
    for packets, frames in runs:
        asked = set(index.packet_of[frames].tolist())
        assert packets == sorted(set(packets))
        assert (refers[packets[0]], packets[-1]) == (set(), max(asked))
        needed = set(asked)
        for packet in reversed(range(len(refers))):
            needed |= refers[packet] if packet in needed else set()
        assert needed <= set(packets)
        assert all(index.last_use[packet] > packet for packet in set(packets[1:]) - asked)
        for frame in frames:  # no later keyframe would have done
            later = [p for p in range(packets[0] + 1, index.packet_of[frame] + 1) if not refers[p]]
            assert all(index.pts[keyframe] > frame for keyframe in later)


class CountingFile(BytesIO):
    bytes_read = 0

    def read(self, size=-1):
        data = super().read(size)
        self.bytes_read += len(data)
        return data


def test_a_short_span_of_a_long_mp4_reads_little_of_it(tmp_path):
    options = {"g": "50", "preset": "ultrafast", "bf": "2", "crf": "1"}
    file = CountingFile(
        write_video(tmp_path / "a.mp4", 3000, fps=25, size=(64, 48), options=options).read_bytes()
    )
    [(_, clip)] = extract_clips(file, [Span(100, 101.6)], Recipe(size=48))
    expected = list(range(2502, 2540, 5))
    assert list(clip.frame_indices) == [read_number(frame) for frame in clip.pixels] == expected
    assert file.bytes_read < len(file.getvalue()) / 5
