"""One contract for the three decoders: bit for bit the pictures of a plain decode."""

import random
import sys

import pytest

from prep.errors import UsageError
from prep.video.decode import DECODERS, choose_decoder
from prep.video.decode.pyav import PyAVDecoder
from prep.video.index import scan
from prep.video.media_file import MediaFile
from prep.video.video import OpenVideo
from tests.media import write_video
from tests.references import corpus_videos
from tests.video.pictures import decode, plain_checksums


@pytest.mark.parametrize("decoder", DECODERS)
def test_planned_decode_of_real_files_equals_a_plain_decode(corpus, decoder, monkeypatch):
    monkeypatch.setattr(scan, "_KEPT_BYTES", 1 << 16)  # so that later frames are sought, as in a long file
    wrong, fell_back, videos = [], [], corpus_videos(corpus)
    for path, count in videos.items():
        expected, rng = plain_checksums(path), random.Random(path.name)
        with OpenVideo(MediaFile(path), decoder) as video:
            for wanted in ([count - 1], [0, *rng.sample(range(count), min(count, 8))], [count // 2]):
                if decode(video, wanted) != {frame: expected[frame] for frame in wanted}:
                    wrong.append((path.name, wanted))
            assert len(video.index()) == len(expected) == count, path.name
            fell_back += [path.name] * bool(video.fell_back)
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


@pytest.mark.parametrize("kept", [1, 20_000, scan._KEPT_BYTES])
def test_only_packets_that_the_scan_did_not_keep_are_read_again(tmp_path, monkeypatch, kept):
    path, seeks, seek = write_video(tmp_path / "a.mp4", 35), [], PyAVDecoder._seek
    monkeypatch.setattr(PyAVDecoder, "_seek", lambda self, pts: seeks.append(pts) or seek(self, pts))
    monkeypatch.setattr(scan, "_KEPT_BYTES", kept)
    with OpenVideo(MediaFile(path)) as video:
        assert [decode(video, [frame])[frame] for frame in (34, 0, 20)] == [
            plain_checksums(path)[n] for n in (34, 0, 20)
        ]
    assert bool(seeks) == (kept < 1 << 20)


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


def test_torchcodec_for_another_cuda_is_not_blamed_on_ffmpeg(monkeypatch):
    class Mismatched:
        def find_spec(self, name, *_):
            if name == "torchcodec":
                raise OSError("libcudart.so.13: cannot open shared object file")

    for name in ("torchcodec", "torchcodec.decoders"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(sys, "meta_path", [Mismatched(), *sys.meta_path])
    with pytest.raises(UsageError, match=r"another torch or CUDA than this one \(libcudart.so.13") as raised:
        choose_decoder("torchcodec", "cpu")
    assert "FFmpeg" not in str(raised.value)


def test_nvdec_says_why_it_cannot_run():
    with pytest.raises(UsageError, match="runs on a GPU"):
        choose_decoder("nvdec", "cpu")
    with pytest.raises(UsageError, match="cannot use 'cuda:99'"):
        choose_decoder("nvdec", "cuda:99")
