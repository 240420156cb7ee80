"""What a file says beside its pictures: alpha, a clean aperture, an orientation. Every decoder obeys it."""

import random
import struct
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from prep import MediaError, Recipe, VideoReader
from prep.pixels.geometry import place
from prep.values import Clip, Span
from prep.video.decode import DECODERS, planes_like
from prep.video.extract import extract_clips
from prep.video.media_file import MediaFile
from prep.video.render.host import Renderer
from prep.video.video import OpenVideo
from tests.media import mutated, paint, psnr, read_number, rewrite_packets, write_video
from tests.references import ffmpeg, ffmpeg_frames


def with_alpha(folder, codec, alpha):
    frames = np.stack([np.dstack([paint(number), alpha]) for number in range(12)])
    (folder / "raw").write_bytes(frames.tobytes())
    source = "-f", "rawvideo", "-pix_fmt", "rgba", "-s", "128x96", "-i", folder / "raw"
    coding = "-c:v", codec, "-pix_fmt", "yuva420p", "-auto-alt-ref", 0, "-g", 5, "-crf", 4, "-b:v", "2M"
    ffmpeg(*source, *coding, "-cpu-used", 5, folder / "a.webm")
    return folder / "a.webm"


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_webm_alpha_goes_over_white(tmp_path, codec):
    alpha = np.tile(np.arange(0, 256, 2, dtype=np.uint8), (96, 1))
    path, share = with_alpha(tmp_path, codec, alpha), alpha[..., None] / 255
    for decoder in DECODERS:
        with VideoReader(path, decoder=decoder, mode="seek", threads=2) as reader:
            for number in (8, 2, 11):
                assert psnr(reader[number], paint(number) * share + 255 * (1 - share)) > 30


def test_opaque_webm_alpha_changes_no_byte(tmp_path):
    data = with_alpha(tmp_path, "libvpx-vp9", np.full((96, 128), 255, np.uint8)).read_bytes()
    unflagged = data.replace(b"\x53\xc0\x81\x01", b"\x53\xc0\x81\x00")
    assert unflagged != data
    assert VideoReader(data, size=32)[:].equal(VideoReader(unflagged, size=32)[:])


def with_aperture(folder, width, height, x, y, track_size=(128, 96)):
    """The index follows the pictures, so it can grow without moving them."""
    data = bytearray(write_video(folder / "a.mp4", 14, options={"crf": "4", "g": "6"}).read_bytes())
    data = data.replace(b"pasp", b"free")
    moov, box = data.rindex(b"moov"), struct.pack(">I4s8i", 40, b"clap", width, 1, height, 1, x, 1, y, 1)
    for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        at = data.index(name, moov) - 4
        data[at : at + 4] = (int.from_bytes(data[at : at + 4]) + len(box)).to_bytes(4)
    at = data.index(b"avcC", moov) - 4
    data[at:at] = box
    struct.pack_into(">H2xH2x", data, data.index(b"tkhd", moov) + 80, *track_size)
    return data


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("track_size", [(128, 96), (48, 80)])
def test_the_clean_aperture_is_cut_out_before_the_turn(tmp_path, decoder, track_size):
    data = with_aperture(tmp_path, 48, 80, -20, 4, track_size)
    with VideoReader(bytes(data), decoder=decoder) as reader:
        assert (reader.width, reader.height) == (48, 80)
        assert psnr(reader[9], paint(9)[12:92, 20:68]) > 30
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, 0, -1 << 16, 0, 1 << 16, 0)
    assert psnr(VideoReader(bytes(data), decoder=decoder)[9], np.rot90(paint(9)[12:92, 20:68])) > 30


def test_the_aperture_is_cut_from_tensors_too_and_an_impossible_one_is_ignored(tmp_path):
    recipe = Recipe(size=48)
    with OpenVideo(MediaFile(bytes(with_aperture(tmp_path, 48, 48, -20, 4)))) as video:
        picture = video.first_picture
        planes = (np.frombuffer(p, np.uint8).reshape(p.height, -1)[:, : p.width] for p in picture.planes)
        tensors = planes_like(picture, *map(torch.tensor, planes))
        rendered = Renderer(video, recipe, partial(place, recipe=recipe))(tensors)
    assert psnr(rendered.pixels, paint(0)[28:76, 20:68]) > 28
    assert VideoReader(bytes(with_aperture(tmp_path, 48, 48, 60, 0))).width == 128


def with_pixel_crop(folder):
    """The crop takes the place of the track's own id, so that only one size has to change."""
    data = write_video(folder / "a.mkv", 3, options={"crf": "4"}).read_bytes()
    uid, video = data.index(b"\x73\xc5\x88"), data.index(b"\xb0\x81\x80\xba\x81\x60")
    size = bytes([data[video - 1] + 8])
    crop = b"\x54\xcc\x81\x10\x54\xaa\x81\x20"  # 16 from the left, 32 from the bottom
    return data[:uid] + b"\xec\x81\0" + data[uid + 11 : video - 1] + size + crop + data[video:]


def test_matroskas_pixel_crop(tmp_path):
    assert psnr(VideoReader(with_pixel_crop(tmp_path))[2], paint(2)[:64, 16:]) > 30


def test_mutated_headers_give_frames_or_a_named_rejection(tmp_path):
    mp4, mkv, rng = bytes(with_aperture(tmp_path, 48, 80, 0, 0)), with_pixel_crop(tmp_path), random.Random(0)
    for data, start, end in (mp4, mp4.rindex(b"moov") - 4, mp4.rindex(b"avcC")), (mkv, 0, 450):
        files = (mutated(data, rng, start, end) for _ in range(80))
        results = [dict(extract_clips(file, [Span()], Recipe(size=8, frames=1)))[0] for file in files]
        assert set(map(type, results)) == {Clip, MediaError}


CANCEL = b"\xc0"


def message(codec, quarters, hflip=0, vflip=0, lasts=True):
    # After the angle, H.264 has a period and an extension flag, and HEVC has a persistence flag.
    tail = {"libx264": (0b10100, 0b01001), "libx265": (0b01000, 0b11000)}[codec][lasts]
    return (hflip << 22 | vflip << 21 | quarters << 19 | tail).to_bytes(3)


def oriented(folder, codec, messages, frames=24, suffix="mp4", open_gop=0, fps=24):
    """GOPs of 12 with B-frames. `messages` gives the content of an orientation message by frame."""
    shape = f"keyint=12:min-keyint=12:bframes=2:b-adapt=0:scenecut=0:open-gop={open_gop}:crf=10"
    options = {"x264-params": shape} if codec == "libx264" else {"x265-params": f"{shape}:log-level=none"}
    plain = write_video(folder / "plain.mp4", frames, fps=fps, size=(64, 64), codec=codec, options=options)

    def add(frame, units):
        if frame not in messages:
            return units
        header, content = b"\x06" if codec == "libx264" else b"\x4e\x01", messages[frame]
        return [header + bytes([47, len(content)]) + content + b"\x80", *units]

    return rewrite_packets(plain, folder / f"turned.{suffix}", add)


def quarter_turns(reader, frames):
    found = []
    for frame, pixels in zip(frames, reader[frames], strict=True):
        found += [k for k in range(4) if psnr(pixels, np.rot90(paint(frame, 64, 64), k)) > 24]
    return found


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_an_orientation_lasts_until_another_or_a_cancel(tmp_path, codec):
    messages = {0: message(codec, 1), 4: message(codec, 2), 7: CANCEL, 8: message(codec, 3, lasts=False)}
    path = oriented(tmp_path, codec, messages | {10: message(codec, 1), 16: message(codec, 3)})
    expected = [1] * 4 + [2] * 3 + [0, 3, 0, 1, 1] + [1] * 4 + [3] * 8
    for decoder in DECODERS:
        with VideoReader(path, decoder=decoder, mode="seek") as reader:
            assert quarter_turns(reader, list(range(24))[::-1]) == expected[::-1], decoder
            assert reader._video._in_order is None
    ffmpeg("-i", path, "-c", "copy", bare := tmp_path / ("a.h264" if codec == "libx264" else "a.hevc"))
    with VideoReader(bare) as reader:
        assert quarter_turns(reader, list(range(24))) == expected
        assert reader._video._in_order is not None


@pytest.mark.parametrize("suffix", ["mp4", "ts"])
def test_the_orientation_that_ffmpegs_filter_writes_holds_for_every_frame(tmp_path, suffix):
    insert = (
        "filter_units=remove_types=6," * (suffix == "mp4")
        + "h264_metadata=display_orientation=insert:rotate=90"
    )
    ffmpeg(
        "-i",
        oriented(tmp_path, "libx264", {}),
        "-c",
        "copy",
        "-bsf:v",
        insert,
        path := tmp_path / f"a.{suffix}",
    )
    assert quarter_turns(VideoReader(path, mode="seek"), list(range(24))) == [1] * 24


def test_an_orientation_ends_where_another_video_is_joined_on(tmp_path):
    turned = oriented(tmp_path, "libx264", {0: message("libx264", 1)}, frames=6, suffix="ts")
    plain = write_video(tmp_path / "b.ts", size=(64, 64), first=6, ticks=range(9, 15), options={"qp": "9"})
    assert quarter_turns(VideoReader(turned.read_bytes() + plain.read_bytes()), [2, 9]) == [1, 0]


@pytest.mark.parametrize("change", [(1, 0, 0), (0, 1, 0), (1, 1, 0), (3, 0, 1)])
def test_later_frames_are_flipped_and_turned_as_ffmpeg_does_the_first(tmp_path, change):
    path = oriented(tmp_path, "libx264", {0: message("libx264", *change)}, frames=6)
    [first], start = ffmpeg_frames(path, [0]), Image.fromarray(paint(0, 64, 64))
    [turn] = [turn for turn in Image.Transpose if psnr(start.transpose(turn), first) > 24]
    assert psnr(VideoReader(path)[4], Image.fromarray(paint(4, 64, 64)).transpose(turn)) > 24


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_an_orientation_reaches_a_span_late_in_a_stream_of_open_gops(tmp_path, suffix):
    path = oriented(tmp_path, "libx264", {0: message("libx264", 1)}, 200, suffix, open_gop=1, fps=5)
    [(_, clip)] = extract_clips(path, [Span(38, 39)], Recipe(size=64, frames=1))
    assert read_number(np.rot90(clip.pixels[0], -1)) == 192


@pytest.mark.parametrize("name", ["a.avi", "a.mov"])
def test_a_palette_that_comes_with_an_earlier_packet_is_kept(tmp_path, name):
    ffmpeg("-i", write_video(tmp_path / "b.mp4", 12), "-pix_fmt", "pal8", "-c:v", "rawvideo", tmp_path / name)
    [(_, clip)] = extract_clips(tmp_path / name, [Span()], Recipe(resize="keep", size=96, frames=2))
    assert np.array_equal(clip.pixels, ffmpeg_frames(tmp_path / name, [3, 9]))
