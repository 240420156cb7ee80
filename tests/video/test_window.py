"""Spans deep inside a video keep their true frame numbers, though what comes before is not demuxed."""

import random
from functools import cache
from io import BytesIO

import av
import pytest

from prep import Recipe
from prep.values import Span
from prep.video.extract import extract_clips
from prep.video.index import matroska
from prep.video.media_file import MediaFile
from prep.video.video import OpenVideo
from tests.media import read_number, write_video
from tests.references import ffmpeg

CODECS = {
    "h264": ["libx264", "-x264-params", "keyint=20:open-gop=1:bframes=3:b-adapt=0"],
    "hevc": ["libx265", "-x265-params", "keyint=20:log-level=none:pools=none:frame-threads=1"],
    "vp8": ["libvpx", "-g", "40", "-auto-alt-ref", "1", "-lag-in-frames", "16", "-b:v", "300k"],
    "vp9": ["libvpx-vp9", "-g", "40", "-auto-alt-ref", "1", "-cpu-used", "5"],
}


@pytest.fixture(scope="module")
def encoded(tmp_path_factory):
    """A minute at 5 frames a second, after an audio track. Two passes make VP8 and VP9 hide frames."""
    folder = tmp_path_factory.mktemp("window")
    plain = write_video(folder / "plain.mp4", 300, fps=5, size=(64, 48))

    @cache
    def encode(codec):
        inputs = "-f", "lavfi", "-i", "sine=d=60:r=8000", "-i", plain, "-map", 0, "-map", 1
        coding = "-passlogfile", folder / "log", "-c:a", "flac", "-threads", 1, "-c:v", *CODECS[codec]
        for passes in (["-pass", "1"], ["-pass", "2"]) if codec.startswith("vp") else ([],):
            ffmpeg(*inputs, *coding, *passes, folder / f"{codec}.mkv")
        return folder / f"{codec}.mkv"

    def mux(codec, *muxing):
        ffmpeg("-i", encode(codec), "-map", 0, "-c", "copy", *muxing, folder / "a.mkv")
        return folder / "a.mkv"

    return mux


def check_spans(path, starts, decoder="pyav"):
    for start in starts:
        [(_, clip)] = extract_clips(path, [Span(start, start + 4.8)], Recipe(size=48), decoder=decoder)
        expected = [5 * start + 1 + 3 * n for n in range(8)]
        assert list(clip.frame_indices) == [read_number(frame) for frame in clip.pixels] == expected


def first_indexed(path, start):
    with OpenVideo(MediaFile(path)) as video:
        return video.index(start, start + 5).first_frame


@pytest.mark.parametrize("muxing", [[], ["-live", "1"], ["-cluster_size_limit", "1", "-write_crc32", "0"]])
@pytest.mark.parametrize("codec", CODECS)
def test_matroska_frames_are_counted_up_to_the_span(encoded, codec, muxing):
    path = encoded(codec, *muxing)
    check_spans(path, (11, 24, 39, 55))
    check_spans(path, [39], "torchcodec")
    check_spans(path, [39], "vali")
    # With a cluster for each frame, B-frames make the clusters' times go back, which is left to the demuxer.
    assert (first_indexed(path, 39) > 100) == (len(muxing) < 4 or codec.startswith("vp"))


@pytest.mark.parametrize("codec", ["h264", "vp8", "vp9"])
def test_many_clusters_are_counted_at_once(encoded, codec, monkeypatch):
    path, singly, count = encoded(codec, "-cluster_time_limit", "1000"), [], matroska._count
    monkeypatch.setattr(matroska, "_count", lambda *arguments: singly.append(1) or count(*arguments))
    check_spans(path, [55])
    assert first_indexed(path, 55) > 200
    at_once = len(singly) / 2
    singly.clear()
    first_indexed(path.read_bytes(), 55)  # bytes cannot be mapped
    assert at_once < len(singly) / 2


def test_damage_is_judged_alike_at_once_and_cluster_by_cluster(encoded):
    path = encoded("vp8", "-cluster_time_limit", "500")
    with av.open(path) as container:
        places = [packet.pos for packet in container.demux(video=0) if packet.size]
    whole, rng, counts = path.read_bytes(), random.Random(0), set()
    for _ in range(100):
        data = bytearray(whole)
        data[rng.choice(places[:-2]) + rng.randrange(-12, 5)] ^= rng.choice([1, 2, 8, 16, 64, 128])
        path.write_bytes(data)
        arguments = places[-1], 2, lambda packet: bool(packet[0] & 16)
        with path.open("rb") as file:
            counts.add(count := matroska.frames_before(file, *arguments))
        assert count == matroska.frames_before(BytesIO(data), *arguments)
    assert counts >= {None, 299}


def test_a_damaged_cluster_leaves_the_counting_to_the_demuxer(encoded):
    path = encoded("h264", "-write_crc32", "0")
    data = bytearray(path.read_bytes())
    data[data.index(b"\xe7", data.index(b"\x1f\x43\xb6\x75", len(data) // 5))] = 0xE9
    path.write_bytes(data)
    assert first_indexed(path, 39) == 0
