"""One contract for the three decoders: bit for bit the pictures of a plain decode."""

import random
import sys
import zlib
from functools import cache

import numpy as np
import pytest

from prep.errors import UsageError
from prep.video.decode import DECODERS, Planes, choose_decoder
from prep.video.index.frame_index import UntrustedIndex
from prep.video.media_file import MediaFile
from prep.video.video import OpenVideo
from tests.media import write_video
from tests.references import corpus_videos, pictures_in_order


def checksum(picture):
    """Of the decoded planes, without their padding."""
    if isinstance(picture, Planes):
        return [zlib.crc32(np.ascontiguousarray(plane)) for plane in picture[:3]]
    width = 4 if picture.format.name == "bgra" else (picture.format.components[0].bits + 7) // 8
    rows = [np.frombuffer(p, np.uint8).reshape(p.height, -1)[:, : p.width * width] for p in picture.planes]
    return [zlib.crc32(np.ascontiguousarray(plane)) for plane in rows]


@cache
def plain_checksums(path):
    return [checksum(picture) for picture in pictures_in_order(path)]


def decode(video, wanted):
    try:
        return dict(video.frames(video.index(), wanted, checksum))
    except UntrustedIndex:
        return dict(video.frames(video.index(), wanted, checksum))


@pytest.mark.parametrize("decoder", DECODERS)
def test_planned_decode_of_real_files_equals_a_plain_decode(corpus, decoder):
    wrong, fell_back, videos = [], [], corpus_videos(corpus)
    for path, count in videos.items():
        expected, rng = plain_checksums(path), random.Random(path.name)
        with OpenVideo(MediaFile(path), decoder) as video:
            for wanted in ([count - 1], [0, *rng.sample(range(count), min(count, 8))], [count // 2]):
                if decode(video, wanted) != {frame: expected[frame] for frame in wanted}:
                    wrong.append((path.name, wanted))
            assert len(video.index()) == len(expected) == count, path.name
            fell_back += [path.name] * video.fell_back
    assert not wrong
    assert len(fell_back) < len(videos) / 4, fell_back


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("decoder", DECODERS)
def test_every_frame_alone_and_backwards(tmp_path, decoder, threads):
    options = {"x264-params": "keyint=10:bframes=3:b-adapt=0:b-pyramid=normal:scenecut=0"}
    path = write_video(tmp_path / "a.mp4", 35, options=options)
    with OpenVideo(MediaFile(path), decoder, threads=threads) as video:
        found = [decode(video, [frame])[frame] for frame in reversed(range(35))]
        assert not video.fell_back
    assert found[::-1] == plain_checksums(path)


@pytest.mark.parametrize(
    ("decoder", "module", "remedy"),
    [
        ("vali", "python_vali", "pip install python_vali"),
        ("torchcodec", "torchcodec.decoders", "pip install"),
    ],
)
def test_a_decoder_that_cannot_load_says_what_to_install(monkeypatch, decoder, module, remedy):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=remedy):
        choose_decoder(decoder, "cpu")
