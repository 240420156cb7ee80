"""Frames from NVDEC, through each library, against a plain decode on the CPU."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
import torchcodec
from av.bitstream import BitStreamFilterContext

from prep import Recipe, VideoReader
from prep.values import Span
from prep.video.decode import nvdec
from prep.video.extract import extract_clips
from prep.video.media_file import MediaFile
from prep.video.video import OpenVideo
from tests.media import paint, psnr, read_number, write_video
from tests.references import corpus_videos
from tests.video.pictures import decode, plain_checksums

FRAMES = 60
_X264 = "keyint=20:bframes=3:b-adapt=0:scenecut=0"
_X265 = "keyint=20:min-keyint=20:bframes=3:b-adapt=0:scenecut=0:log-level=none:pools=1:open-gop="
_VP9 = {"g": "30", "b": "300k", "auto-alt-ref": "1", "lag-in-frames": "16", "deadline": "realtime"}
KINDS = {
    "h264.mp4": ("libx264", "yuv420p", {"x264-params": _X264}),
    "h264.ts": ("libx264", "yuv420p", {"x264-params": _X264}),
    "h264_open_gop.mkv": ("libx264", "yuv420p", {"x264-params": _X264 + ":open-gop=1"}),
    "hevc_10_bits.mp4": ("libx265", "yuv420p10le", {"x265-params": _X265 + "0"}),
    "hevc_open_gop.mp4": ("libx265", "yuv420p", {"x265-params": _X265 + "1"}),
    "vp8.webm": ("libvpx", "yuv420p", {"g": "20"}),
    "vp9_hidden_frames.webm": (
        "libvpx-vp9",
        "yuv420p",
        {
            "g": "30",
            "auto-alt-ref": "1",
            "deadline": "realtime",
            "cpu-used": "5",
            "lag-in-frames": "16",
            "b": "300k",
        },
    ),
    "av1.mp4": ("libsvtav1", "yuv420p", {"g": "20"}),
    "av1_10_bits.mkv": ("libsvtav1", "yuv420p10le", {"g": "20"}),
}


def write_kind(folder, name, size=(328, 200)):
    """The size is no multiple of 16, so the coded picture is larger than the one shown."""
    codec, pixel_format, options = KINDS[name]
    with av.open(str(path := folder / name), "w") as container:
        stream = container.add_stream(codec, rate=25, options=options)
        (stream.width, stream.height), stream.pix_fmt = size, pixel_format
        for number in range(FRAMES):
            frame = av.VideoFrame.from_ndarray(paint(number, *size), format="rgb24")
            frame.pts, frame.time_base = number, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_sizes(folder, *sizes):
    """One H.264 stream with 24 frames of each size."""
    with av.open(str(path := folder / "changing.ts"), "w") as joined:
        for number, size in enumerate(sizes):
            ticks = range(10 + 24 * number, 34 + 24 * number)
            with av.open(str(write_video(folder / "part.ts", size=size, ticks=ticks))) as part:
                stream = joined.streams[0] if number else joined.add_stream_from_template(part.streams[0])
                for packet in filter(lambda packet: packet.size, part.demux()):
                    packet.stream = stream
                    joined.mux(packet)
    return path


@pytest.fixture(params=["nvdec", "torchcodec", "vali"])
def decoder(request):
    if request.param == "vali":
        pytest.importorskip("python_vali")
    return request.param


def on_gpu(path, decoder):
    return OpenVideo(MediaFile(path), decoder, "cuda")


class OnTheCpu:
    """FFmpeg's decoder without the card. Its pictures have the layout that NVDEC's have."""

    def __init__(self, device, codec):
        vars(self)["context"] = av.CodecContext.create({"av1": "libdav1d"}.get(codec, codec), "r")

    def __getattr__(self, name):
        return getattr(self.context, name)

    def __setattr__(self, name, value):
        setattr(self.context, name, value)

    def decode(self, packet):
        pictures = self.context.decode(packet)
        layouts = {"yuv420p": "nv12", "yuvj420p": "nv12", "yuv420p10le": "p010le"}
        laid_out = [picture.reformat(format=layouts[picture.format.name]) for picture in pictures]
        for picture, copy in zip(pictures, laid_out, strict=True):
            copy.color_range = picture.color_range
        return laid_out


@pytest.fixture
def no_card(monkeypatch):
    """All of the nvdec decoder runs, but for FFmpeg's hand-over to the GPU."""
    monkeypatch.setattr(nvdec, "_context_on", OnTheCpu)
    monkeypatch.setattr(nvdec, "card_decodes", lambda *_: True)


@pytest.mark.parametrize(
    "name", ["h264_open_gop.mkv", "h264.ts", "hevc_10_bits.mp4", "vp9_hidden_frames.webm"]
)
def test_a_core_beside_nvdec_makes_the_same_clip(tmp_path, no_card, name):
    path, recipe = write_kind(tmp_path, name, (152, 144)), Recipe(size=48, decoding="fast")
    [(_, expected)] = extract_clips(path, [Span()], Recipe(size=48))
    for decoder, reason in (("nvdec", ""), ("pyav", "worker on the CPU")):
        [(_, clip)] = extract_clips(path, [Span()], recipe, decoder=decoder, device="cuda")
        assert np.array_equal(clip.pixels, expected.pixels)
        assert clip.cpu_fallback == reason


def test_a_clip_says_why_it_left_the_gpu(tmp_path, no_card, monkeypatch):
    def reasons(path, *spans):
        clips = extract_clips(path, spans or [Span()], Recipe(size=48), decoder="nvdec", device="cuda")
        return [clip.cpu_fallback for _, clip in clips]

    changing = write_sizes(tmp_path, (96, 64), (128, 96), (96, 64))
    assert reasons(changing, Span(0, 1), Span(1, 2), Span(2, 3)) == ["", "size or format changes", ""]
    assert reasons(write_video(tmp_path / "a.mp4", 2, size=(32, 32))) == ["h264 outside 48 to 4096 px"]
    assert reasons(write_video(tmp_path / "a.avi", 2, codec="mpeg4")) == ["mpeg4 is not exact"]
    monkeypatch.setattr(nvdec, "card_decodes", lambda device, codec, *_: codec == "h264")
    assert reasons(write_video(tmp_path / "a.webm", 2, codec="libvpx")) == ["this GPU has no 8-bit vp8"]


@pytest.fixture
def card(monkeypatch):
    """torchcodec's CPU decoder in NVDEC's place, with a record of the packets that it is given."""
    library, card = torchcodec.decoders, SimpleNamespace(cpu_fallback=False, fed=[], capacities=[])

    class StandIn(library.VideoPacketDecoder):
        def __init__(self, parameters, device, **options):
            super().__init__(parameters, "cpu", **options)

        def decode(self, packet):
            card.fed.append(packet.pts)
            return super().decode(packet)

    monkeypatch.setattr(library, "VideoPacketDecoder", StandIn)
    monkeypatch.setattr(library, "VideoDecoder", lambda *_, **__: card)
    monkeypatch.setattr(library, "set_nvdec_cache_capacity", card.capacities.append)
    return card


@pytest.mark.parametrize("silent_fallback", [False, True])
def test_torchcodecs_own_fallback_is_counted(tmp_path, card, silent_fallback):
    card.cpu_fallback = silent_fallback
    with on_gpu(write_video(tmp_path / "a.mp4", 4), "torchcodec") as video:
        decode(video, [2])
        assert (bool(video.fell_back), bool(card.fed)) == (silent_fallback, not silent_fallback)


def test_torchcodec_is_not_fed_pictures_that_nvdec_would_drop(tmp_path, card):
    path = write_kind(tmp_path, "h264_open_gop.mkv", (96, 64))
    with on_gpu(path, "torchcodec") as video:
        assert decode(video, [9, 30]) == {frame: plain_checksums(path)[frame] for frame in (9, 30)}
        assert 0 < max(card.fed) < video.index().ticks[20]
        assert video.fell_back


def test_torchcodec_caches_no_decoder_that_saw_the_size_change(tmp_path, card):
    path = write_sizes(tmp_path, (96, 64), (128, 96), (96, 64))
    with on_gpu(path, "torchcodec") as video:
        assert decode(video, [30, 60]) == {frame: plain_checksums(path)[frame] for frame in (30, 60)}
    assert card.capacities == [0, torchcodec.decoders.get_nvdec_cache_capacity()]


@pytest.mark.gpu
@pytest.mark.parametrize("name", KINDS)
def test_nvdec_gives_the_pictures_of_a_plain_decode(tmp_path, name, decoder):
    path = write_kind(tmp_path, name)
    expected = plain_checksums(path)
    if "hidden" in name:
        with av.open(str(path)) as container:
            split = BitStreamFilterContext("vp9_superframe_split", container.streams[0])
            assert sum(len(split.filter(packet)) for packet in container.demux()) > FRAMES
    with on_gpu(path, decoder) as video:
        for wanted in ([9], range(FRAMES), range(3, FRAMES, 7), *([n] for n in reversed(range(FRAMES)))):
            found = decode(video, wanted)
            assert [expected.index(found[n]) if found[n] in expected else None for n in wanted] == [*wanted]
            # torchcodec is given no run that begins with an open GOP's leading pictures.
            spared = decoder == "torchcodec" and "open_gop" in name and wanted != [9]
            lacking = name.startswith("av1") and not nvdec.card_decodes("cuda", "av1")
            if lacking:
                assert video.fell_back.startswith("this GPU has no")
            else:
                assert video.fell_back in (["", "open GOP or hidden frames"] if spared else [""])


@pytest.mark.gpu
def test_mpeg4_is_near_the_cpu_and_so_nvdec_leaves_it(tmp_path, decoder):
    path = write_video(tmp_path / "a.mp4", 40, size=(320, 240), codec="mpeg4", options={"bf": "2", "b": "2M"})
    wanted = range(1, 40, 3)
    with VideoReader(path, device="cuda", decoder=decoder) as reader:
        frames = reader.read_frames(wanted).cpu()
    assert list(map(read_number, frames)) == list(wanted)
    assert psnr(frames, [paint(number, 320, 240) for number in wanted]) > 30
    with on_gpu(path, decoder) as video:
        decode(video, wanted)
        assert video.fell_back == ("mpeg4 is not exact" if decoder == "nvdec" else "")


@pytest.mark.gpu
def test_a_stream_that_changes_size_spoils_neither_itself_nor_the_next_file(tmp_path, decoder):
    small, large = (352, 208), (480, 304)
    path = write_sizes(tmp_path, small, large, small)
    for wanted in (range(72), [3, 30], [30, 60], [30]):
        with on_gpu(path, decoder) as video:
            assert decode(video, wanted) == {frame: plain_checksums(path)[frame] for frame in wanted}
        for size in (large, small):
            following = write_video(tmp_path / f"{size[0]}.ts", 24, size=size)
            with on_gpu(following, decoder) as video:
                assert list(decode(video, range(24)).values()) == plain_checksums(following)
                assert not video.fell_back


@pytest.mark.gpu
def test_nvdec_works_beside_a_torch_that_started_cuda_first(tmp_path):
    program = (
        "import sys, torch; torch.ones(1, device='cuda'); import prep;"
        "reader = prep.VideoReader(sys.argv[1], device='cuda', decoder='nvdec');"
        "assert torch.equal(reader[:9].cpu(), prep.VideoReader(sys.argv[1])[:9]);"
        "assert not reader._video.fell_back, reader._video.fell_back"
    )
    subprocess.run([sys.executable, "-c", program, write_video(tmp_path / "a.mp4")], check=True)


@pytest.mark.gpu
def test_frames_are_read_on_a_stream_of_the_callers(tmp_path, decoder):
    path = write_video(tmp_path / "a.mp4", size=(320, 240))
    with torch.cuda.stream(torch.cuda.Stream()), VideoReader(path, device="cuda", decoder=decoder) as reader:
        assert list(map(read_number, reader[::7].cpu())) == list(range(0, 48, 7))


@pytest.mark.gpu
def test_threads_share_nvdec(tmp_path):
    paths = [write_video(tmp_path / f"{n}.mp4", size=(160 + 32 * n, 120), first=50 * n) for n in range(4)]

    def read(path):
        with on_gpu(path, "nvdec") as video:
            return list(decode(video, range(48)).values()), video.fell_back

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(read, paths * 4)) == [(plain_checksums(path), "") for path in paths * 4]


@pytest.mark.gpu
def test_real_files(corpus, decoder):
    wrong, fell_back, videos = [], [], corpus_videos(corpus)
    for path, count in videos.items():
        wanted = random.Random(path.name).sample(range(count), min(count, 8))
        with on_gpu(path, decoder) as video:
            exact = decode(video, wanted) == {frame: plain_checksums(path)[frame] for frame in wanted}
            wrong += [path.name] * (not exact and (decoder == "nvdec" or not video.codec.startswith("mpeg")))
            fell_back += [f"{path.name}: {video.fell_back}"] * bool(video.fell_back)
    print(f"{decoder} left {len(fell_back)} of {len(videos)} files to the CPU: {fell_back}")
    assert not wrong
    assert len(fell_back) < len(videos) / 2
