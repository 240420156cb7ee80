"""Frames look as a player shows them. The references are the FFmpeg command and Pillow."""

import struct
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from prep import Recipe, VideoReader
from prep.pixels.geometry import place
from prep.values import Span
from prep.video.decode import planes_like
from prep.video.decode.vali import semi_planar
from prep.video.extract import extract_clips
from prep.video.media_file import MediaFile
from prep.video.render.host import Renderer
from prep.video.video import OpenVideo
from tests.media import paint, psnr, read_number, write_video
from tests.references import clip_crop, corpus_videos, ffmpeg, ffmpeg_frames

TONEMAP = (
    "zscale=t=linear:npl=100,format=gbrpf32le,zscale=p=bt709,tonemap=hable:desat=0,"
    "zscale=t=bt709:m=bt709:r=tv,format=yuv444p"
)


def clip_of(path, end=None, **settings):
    [(_, clip)] = extract_clips(path, [Span(None, end)], Recipe(**settings))
    return clip


def worst_psnr(path, clip, filters="null", fit=clip_crop):
    pictures = ffmpeg_frames(path, clip.frame_indices, filters)
    shown = (picture.resize((clip.width, clip.height), Image.BICUBIC) for picture in pictures)
    return min(psnr(frame, fit(picture)) for frame, picture in zip(clip.pixels, shown, strict=True))


def test_real_clips_are_within_38_db_of_ffmpeg_and_pillow(corpus):
    paths = [path for path in corpus_videos(corpus) if path.parent.name == "clips"]
    # Colour and geometry are the same all through a clip, and test_decoders.py checks its later pictures.
    scores = {path.name: worst_psnr(path, clip_of(path, 1, frames=3, tonemap=False)) for path in paths}
    assert len(scores) == 23
    assert {name: score for name, score in scores.items() if score < 38} == {}


def test_real_formats_have_ffmpegs_colours_and_orientation(corpus):
    paths = [path for path in corpus_videos(corpus) if path.parent.name == "formats"]
    scores = {}
    for path in paths:
        clip = clip_of(path, tonemap=False, deinterlace=False, frames=1)
        expected = clip_crop(ffmpeg_frames(path, clip.frame_indices)[0].resize((clip.width, clip.height)))
        # The median, as FFmpeg before 7.1 ignores where chroma is sited, and test cards have hard edges.
        scores[path.name] = np.median(np.abs(clip.pixels[0].astype(int) - expected).max(axis=-1))
        assert psnr(clip.pixels[0], expected) > 26, path.name
    assert {name: score for name, score in scores.items() if score > 5} == {}


@pytest.mark.parametrize(
    ("name", "size"),
    [("clips/arm_wrestling.mp4", (427, 256)), ("formats/nasa_13013_rotated.mp4", (270, 480))],
)
def test_displayed_size(corpus, name, size):
    clip = clip_of(corpus / name, frames=1)
    assert (clip.width, clip.height) == size


@pytest.mark.parametrize(
    ("matrix", "turn"),
    [
        ((0, 1, -1, 0), Image.Transpose.ROTATE_270),
        ((-1, 0, 0, -1), Image.Transpose.ROTATE_180),
        ((0, -1, 1, 0), Image.Transpose.ROTATE_90),
        ((-1, 0, 0, 1), Image.Transpose.FLIP_LEFT_RIGHT),
        ((1, 0, 0, -1), Image.Transpose.FLIP_TOP_BOTTOM),
        ((0, 1, 1, 0), Image.Transpose.TRANSPOSE),
        ((0, -1, -1, 0), Image.Transpose.TRANSVERSE),
    ],
)
def test_rotation_and_mirroring(tmp_path, matrix, turn):
    path = write_video(tmp_path / "a.mp4", 1, first=11, options={"crf": "1"})
    data, (a, b, c, d) = bytearray(path.read_bytes()), (value << 16 for value in matrix)
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a, b, 0, c, d)
    path.write_bytes(data)
    expected = Image.fromarray(paint(11)).transpose(turn)
    assert psnr(ffmpeg_frames(path, [0])[0], expected) > 30
    assert psnr(clip_of(path, size=64).pixels[0], clip_crop(expected, 64)) > 30
    assert psnr(VideoReader(path)[0], expected) > 30


@pytest.mark.parametrize("matrix", ["bt709", "smpte170m", "bt2020nc"])
@pytest.mark.parametrize("levels", ["tv", "pc"])
def test_colour_matrix_and_range(tmp_path, matrix, levels):
    Image.new("RGB", (64, 64), (200, 40, 90)).save(tmp_path / "a.png")
    graph = f"scale=out_color_matrix={matrix.removesuffix('nc')}:out_range={levels},format=yuv420p"
    tags = "-colorspace", matrix, "-color_range", levels
    ffmpeg("-i", tmp_path / "a.png", "-vf", graph, *tags, "-crf", 1, path := tmp_path / "a.mkv")
    for pixels in (clip_of(path, size=32).pixels, VideoReader(path)[:].numpy()):
        assert np.abs(pixels.astype(int) - (200, 40, 90)).max() <= 3


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
def test_pad_and_stretch(tmp_path, interpolation):
    path, method = (
        write_video(tmp_path / "a.mp4", 4, size=(320, 160)),
        Image.Resampling[interpolation.upper()],
    )
    fits = {
        "pad": lambda picture: ImageOps.pad(picture, (64, 64), method),
        "stretch": lambda picture: picture.resize((64, 64), method),
    }
    for resize, fit in fits.items():
        assert (
            worst_psnr(path, clip_of(path, size=64, resize=resize, interpolation=interpolation), fit=fit) > 35
        )


@pytest.mark.parametrize("name", ["clips/phone_building_1080p.mp4", "formats/nasa_13013_hdr.mp4"])
def test_hdr_is_tone_mapped_as_by_zscale(corpus, name):
    mapped, plain = (clip_of(corpus / name, 1, frames=1, tonemap=tonemap) for tonemap in (True, False))
    expected = clip_crop(ffmpeg_frames(corpus / name, mapped.frame_indices, TONEMAP)[0])
    assert psnr(mapped.pixels[0], expected) > 35 > psnr(plain.pixels[0], expected)


def test_interlaced_video_loses_its_combing(tmp_path):
    box = "color=black:s=128x96:r=50:d=0.4[a];color=white:s=32x96:r=50[b];[a][b]overlay=n*4:shortest=1"
    options = "-vf", "tinterlace=interleave_top,setfield=tff", "-flags", "+ildct+ilme", "-crf", 5
    ffmpeg("-f", "lavfi", "-i", box, *options, path := tmp_path / "a.mp4")
    on, off = (VideoReader(path, deinterlace=wanted)[5].numpy().astype(int) for wanted in (True, False))
    assert np.abs(np.diff(on, axis=0)).max() < 40 < 200 < np.abs(np.diff(off, axis=0)).max()


@pytest.mark.parametrize("decoder", ["pyav", "torchcodec", "vali"])
def test_a_size_change_in_mid_stream(tmp_path, decoder):
    first = write_video(tmp_path / "a.ts", ticks=range(10, 22))
    second = write_video(tmp_path / "b.ts", size=(256, 192), first=12, ticks=range(22, 34))
    (path := tmp_path / "both.ts").write_bytes(first.read_bytes() + second.read_bytes())
    frames = VideoReader(path, decoder=decoder).read_frames([3, 20])
    assert frames.shape == (2, 96, 128, 3)
    assert [read_number(frame) for frame in frames] == [3, 20]


@pytest.mark.parametrize("settings", [{}, {"resize": "pad"}, {"crop": "ruclip", "interpolation": "bilinear"}])
@pytest.mark.parametrize("name", ["dog_720p.mp4", "arm_wrestling.mp4", "phone_building_1080p.mp4"])
def test_the_gpu_renderer_agrees_with_the_cpus_when_run_on_tensors(corpus, name, settings):
    recipe = Recipe(**settings)
    with OpenVideo(MediaFile(corpus / "clips" / name)) as video:
        render, picture = Renderer(video, recipe, partial(place, recipe=recipe)), video.first_picture
        expected, depth = render(picture).pixels, picture.format.components[0].bits
        dtype = np.uint8 if depth == 8 else np.uint16
        y, u, v = (np.frombuffer(p, dtype).reshape(p.height, -1)[:, : p.width] for p in picture.planes)
        planar = planes_like(picture, *(torch.tensor(plane) for plane in (y, u, v)))
        nv12 = np.concatenate([y, np.stack([u, v], axis=-1).reshape(len(u), -1)]) << (-depth % 8)
        for planes in (planar, semi_planar(torch.tensor(nv12), picture)):
            assert psnr(render(planes).pixels, expected) > 38
