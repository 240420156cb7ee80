"""Spliced, mutated and oversized streams: each result is the right frames or a named rejection."""

import random
from io import BytesIO
from itertools import pairwise

import av
import numpy as np
import pytest

from prep import MediaError, Recipe, VideoReader
from prep.values import Span
from prep.video.extract import extract_clips
from prep.video.index import matroska, scan
from prep.video.index.bitstream import classifier
from prep.video.index.nal import H264, Hevc
from prep.video.index.roles import Role
from tests.media import mutated, read_number, rewrite_packets, write_video
from tests.references import ffmpeg

CLUSTER = b"\x1f\x43\xb6\x75"


def clip_of(media, *span):
    return dict(extract_clips(media, [Span(*span)], Recipe(size=48, frames=4)))[0]


def numbers(frames):
    return [read_number(frame) for frame in frames]


def hevc(folder, open_gop):
    """Keyframes at 0, 12 and 24. With open GOPs, frames 9 to 11 are leading pictures of frame 12."""
    shape = f"keyint=12:min-keyint=12:bframes=3:b-adapt=0:scenecut=0:open-gop={open_gop}"
    options = {"x265-params": f"{shape}:log-level=none:pools=none"}
    return write_video(folder / "plain.mp4", 30, size=(64, 48), codec="libx265", options=options)


def as_bla(frame, units):
    return [b"\x20" + unit[1:] for unit in units] if frame == 12 else units


def dropping_prior_pictures(frame, units):
    return [unit[:2] + bytes([unit[2] | 0x40]) + unit[3:] for unit in units] if frame == 12 else units


def ending_the_sequence(last):
    return lambda frame, units: [*units, b"\x48\x01"] if frame == last else units


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize(
    ("open_gop", "change"),
    [(1, as_bla), (1, ending_the_sequence(7)), (0, dropping_prior_pictures)],
    ids=["BLA", "end of sequence", "IDR"],
)
def test_pictures_that_a_splice_hides_are_no_frames(tmp_path, open_gop, change, suffix):
    path = rewrite_packets(hevc(tmp_path, open_gop), tmp_path / f"a.{suffix}", change)
    raw = ffmpeg("-i", path, "-vsync", 0, "-f", "rawvideo", "-pix_fmt", "rgb24", "-")
    expected = numbers(np.frombuffer(raw, np.uint8).reshape(-1, 48, 64, 3))
    assert expected[-18:] == list(range(12, 30))
    assert not {9, 10, 11}.intersection(expected) if open_gop else len(expected) < 30
    with VideoReader(path) as reader:
        assert (len(reader), read_number(reader[20])) == (len(expected), expected[20])
        assert numbers(reader) == expected
        assert reader.timestamps.tolist() == pytest.approx([n / 24 for n in expected], abs=1e-3)


@pytest.mark.parametrize("open_gop", [0, 1])
def test_without_a_splice_leading_pictures_are_frames_of_the_plan(tmp_path, open_gop, fallbacks):
    change = ending_the_sequence(None if open_gop else 9)  # before an IDR it hides nothing
    path = rewrite_packets(hevc(tmp_path, open_gop), tmp_path / "a.mp4", change)
    assert numbers(VideoReader(path, mode="seek")[:]) == list(range(30))
    assert not fallbacks


@pytest.fixture(scope="module", params=["a.webm", "a.mkv"])
def clustered(request, tmp_path_factory):
    """100 frames at 2 a second, and where each frame's block has its data."""
    codec, options = "libvpx-vp9", {"g": "10", "cpu-used": "8", "deadline": "realtime"}
    if request.param == "a.mkv":
        codec, options = "libx264", {"g": "10", "bf": "2", "preset": "ultrafast"}
    path = tmp_path_factory.mktemp("damage") / request.param
    write_video(path, 100, fps=2, size=(48, 48), codec=codec, options=options)
    with av.open(path) as container:
        return path.read_bytes(), [packet.pos for packet in container.demux() if packet.size]


def test_frames_that_the_demuxer_skips_are_damaged_and_not_a_pause(clustered):
    data, blocks = clustered
    data = data[: blocks[73]] + b"\0" + data[blocks[73] + 1 :]
    assert [clip_of(data, *span).reason for span in [(37, 39), (0, 50 / 1.2)]] == ["damaged"] * 2
    assert numbers(clip_of(data, 10, 14).pixels) == [21, 23, 25, 27]
    assert numbers(clip_of(data, 45, 49).pixels) == [91, 93, 95, 97]


def test_a_real_pause_is_no_damage_even_with_padding_or_a_cut_after_it(tmp_path):
    ticks = [*range(30), *range(60, 120)]
    data = write_video(tmp_path / "a.mkv", fps=2, size=(48, 48), ticks=ticks).read_bytes()
    for variant in (data, data + bytes(100), data[: data.rindex(CLUSTER) + 50]):
        assert numbers(clip_of(variant, 13, 21).pixels) == [28, 29, 29, 29]


def test_mutated_framing_gives_the_right_frames_or_a_rejection(clustered):
    (data, blocks), rng, outcomes = clustered, random.Random(0), set()
    expected = clip_of(data, 40, 44).pixels
    starts = [data.rindex(CLUSTER, 0, block) for block in blocks]
    for _ in range(100):
        frame = rng.randrange(50, 90)
        # A cluster's id and size, or a block's size, track and flags
        at = rng.choice([starts[frame] + rng.randrange(6), blocks[frame] + rng.choice([-1, 0, 3])])
        clip = clip_of(data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :], 40, 44)
        outcomes.add("rejected" if isinstance(clip, MediaError) else np.array_equal(clip.pixels, expected))
    assert outcomes == {True, "rejected"}


def test_a_mutated_timestamp_moves_no_frame_by_more_than_one_place(clustered):
    (data, blocks), rng = clustered, random.Random(0)
    for _ in range(15):
        at = blocks[rng.randrange(10, 78)] + 1
        clip = clip_of(data[:at] + rng.randbytes(2) + data[at + 2 :], 0, 48)
        assert (
            isinstance(clip, MediaError)
            or np.abs(np.subtract(numbers(clip.pixels), [12, 36, 60, 84])).max() <= 1
        )


def test_a_mutated_picture_never_reaches_past_the_next_keyframe(clustered):
    (data, blocks), rng = clustered, random.Random(0)
    expected = clip_of(data, 40, 44).pixels
    for _ in range(30):
        start, end = rng.choice(list(pairwise(blocks[70:80])))
        at = rng.randrange(start + 4, end - 3)
        spans = [Span(35, 40), Span(40, 44)]
        changed = data[:at] + rng.randbytes(1) + data[at + 1 :]
        later = dict(extract_clips(changed, spans, Recipe(size=48, frames=4)))[1]
        assert isinstance(later, MediaError) or np.array_equal(later.pixels, expected)


def test_a_block_outside_its_group_is_not_counted(clustered):
    data, blocks = clustered
    assert matroska.frames_before(BytesIO(data), blocks[80], 1, None) == 80
    at = data.rindex(b"\xa3", 0, blocks[65] - 1)
    assert matroska.frames_before(BytesIO(data[:at] + b"\xa1" + data[at + 1 :]), blocks[80], 1, None) is None


def test_the_matroska_parsers_take_any_bytes(clustered):
    (data, blocks), rng = clustered, random.Random(0)
    for _ in range(300):
        file = BytesIO(changed := mutated(data, rng, end=rng.choice([60, blocks[0], blocks[30]])))
        assert matroska.declared_size(changed[:128]) >= 0
        assert (matroska.frames_before(file, blocks[30], 1, None) or 0) <= 31
        assert all(first < last for first, last in matroska.losses(file, 20_000))


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg2video", "mpeg4", "libvpx", "libvpx-vp9"])
def test_the_packet_parsers_take_any_bytes(tmp_path, codec):
    options, rng = {"x265-params": "log-level=none"} if codec == "libx265" else {}, random.Random(codec)
    with av.open(
        write_video(tmp_path / "a.mkv", 6, size=(64, 48), codec=codec, options=options)
    ) as container:
        context, packets = (
            container.streams.video[0].codec_context,
            [bytes(p) for p in container.demux() if p.size],
        )
        for _ in range(300):
            parser = {"libx264": H264, "libx265": Hevc}.get(codec)
            classify = (
                parser(mutated(context.extradata, rng, end=40 if parser is H264 else 110))
                if parser
                else classifier(context)
            )
            for number, data in enumerate(packets):
                packet = av.Packet(
                    mutated(data, rng, end=min(len(data), 24))[: rng.choice([3, 9, None])] or b"\0"
                )
                packet.is_keyframe = True
                role = classify(packet)
                assert isinstance(role, Role) and all(0 < back <= number for back in role.releases)


@pytest.mark.parametrize("name", ["a.mp4", "a.ts", "a.h264"])
def test_too_many_frames_are_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(scan, "MAX_FRAMES", 10)
    assert clip_of(write_video(tmp_path / name, 11, size=(48, 48))).reason == "too_large"
    assert len(clip_of(write_video(tmp_path / name, 10, size=(48, 48))).pixels) == 4


def test_a_clock_that_restarts_or_repeats_a_time_keeps_the_frames_in_order(tmp_path, fallbacks):
    def part(first, ticks):
        return write_video(tmp_path / "a.ts", first=first, ticks=ticks, size=(48, 48)).read_bytes()

    middle = part(80, range(10, 50))
    assert numbers(VideoReader(part(0, range(200, 280)) + middle)[[5]]) == [5]
    assert numbers(VideoReader(middle + part(120, range(49, 55)))[[45]]) == [125]
    assert len(fallbacks) == 2
