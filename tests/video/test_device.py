"""The same checks on the CPU and on a GPU, with generated media alone."""

from io import BytesIO

import numpy as np
import pytest
import torch
from av import VideoFrame
from PIL import Image
from torchvision.transforms import v2

from prep import Recipe, VideoReader
from prep.dataset.payloads import payload_for
from prep.pixels.geometry import place
from prep.recipe import CLIP_MEAN, CLIP_STD
from prep.values import Clip, Span
from prep.video.decode import Planes
from prep.video.extract import extract_clips
from prep.video.media_file import MediaFile
from prep.video.render.device import render_on_device
from prep.video.render.look import Look
from prep.video.video import OpenVideo
from tests.media import paint, psnr, read_number, write_video
from tests.references import clip_crop

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.mark.parametrize("decoder", ["torchcodec", "vali"])
@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_a_reader_gives_the_frames_asked_for_on_its_device(tmp_path, device, decoder, codec):
    if device == "cuda" and decoder == "vali":
        pytest.importorskip("python_vali")
    path = write_video(tmp_path / "a.mp4", 60, size=(320, 240), codec=codec, options={"g": "20", "crf": "12"})
    wanted = [41, 3, 59, 22, 3, 23]
    with VideoReader(path, device=device, decoder=decoder) as reader:
        frames = reader.read_frames(wanted)
    assert frames.device.type == device
    assert list(map(read_number, frames.cpu())) == wanted
    assert psnr(frames.cpu(), [paint(number, 320, 240) for number in wanted]) > 30
    with OpenVideo(MediaFile(path), decoder, device) as video:
        pictures = [picture for _, picture in video.frames(video.index(), wanted, lambda picture: picture)]
        assert not video.fell_back
    # PyAV's pictures have no `y`.
    assert {torch.as_tensor(picture.y).device.type for picture in pictures} == {device}


def test_the_cpu_decodes_what_nvdec_does_not_take_and_says_so(tmp_path, device):
    path = write_video(tmp_path / "a.mkv", 16, fps=25, codec="mpeg1video")
    with OpenVideo(MediaFile(path), "torchcodec", device) as video:
        kinds = {kind for _, kind in video.frames(video.index(), range(1, 16, 2), type)}
        assert (kinds, bool(video.fell_back)) == (
            ({VideoFrame}, True) if device == "cuda" else ({Planes}, False)
        )
    [(_, clip)] = extract_clips(path, [Span()], Recipe(), decoder="torchcodec", device=device)
    assert list(map(read_number, clip.pixels)) == list(range(1, 16, 2))
    assert clip.cpu_fallback == ("mpeg1video in yuv420p" if device == "cuda" else "")


@pytest.mark.parametrize("size", [224, 16])
def test_a_picture_on_the_device_is_scaled_as_pillow_does(device, size):
    """At 16 px it shrinks 67 times, which is beyond CUDA's antialiased resize."""
    image = Image.fromarray(paint(5, 192, 108)).resize((1920, 1080))
    like = VideoFrame.from_image(image).reformat(format="yuv420p")
    rows = torch.from_numpy(like.to_ndarray()).to(device)
    planes = Planes(rows[:1080], *rows[1080:].view(2, 540, 960), 8, like)
    placement = place(image.size, Recipe(size=size))
    pixels = render_on_device(planes, Look(image.size), placement, "bicubic", None)
    assert pixels.device.type == device
    assert psnr(pixels.cpu(), clip_crop(image, size)) > 35


def test_tensors_are_stored_as_arrays_are(device):
    frames = np.stack([paint(number, 96, 96) for number in range(2)])
    clip = Clip(torch.from_numpy(frames).to(device), *[None] * 8)
    jpegs = payload_for(Recipe(frames=2)).encode(clip)
    assert psnr([Image.open(BytesIO(jpegs[f"00{number}.jpg"])) for number in range(2)], frames) > 30
    assert jpegs == payload_for(Recipe(frames=2)).encode(Clip(frames, *[None] * 8))
    stored = np.load(BytesIO(payload_for(Recipe(storage="float16")).encode(clip)["frames.npy"]))
    expected = v2.Normalize(CLIP_MEAN, CLIP_STD)(torch.from_numpy(frames).permute(0, 3, 1, 2) / 255)
    assert np.array_equal(stored, expected.half())
