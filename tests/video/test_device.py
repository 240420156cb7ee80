"""The same checks on the CPU and on a GPU, with generated media alone."""

from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from prep import Recipe, VideoReader
from prep.dataset.payloads import payload_for
from prep.recipe import CLIP_MEAN, CLIP_STD
from prep.values import Clip, Span
from prep.video.extract import extract_clips
from tests.media import paint, psnr, read_number, write_video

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
    [(_, clip)] = extract_clips(path, [Span()], Recipe(), decoder=decoder, device=device)
    assert not clip.cpu_fallback


def test_the_cpu_decodes_what_nvdec_does_not_take_and_says_so(tmp_path, device):
    path = write_video(tmp_path / "a.mkv", 16, fps=25, codec="ffv1")
    [(_, clip)] = extract_clips(path, [Span()], Recipe(), decoder="torchcodec", device=device)
    assert list(map(read_number, clip.pixels)) == list(range(1, 16, 2))
    assert clip.cpu_fallback == (device == "cuda")


def test_tensors_are_encoded_on_their_device(device):
    frames = np.stack([paint(number, 96, 96) for number in range(2)])
    clip = Clip(torch.from_numpy(frames).to(device), *[None] * 8)
    jpegs = payload_for(Recipe(frames=2)).encode(clip)
    assert psnr([Image.open(BytesIO(jpegs[f"00{number}.jpg"])) for number in range(2)], frames) > 30
    stored = np.load(BytesIO(payload_for(Recipe(storage="float16")).encode(clip)["frames.npy"]))
    expected = v2.Normalize(CLIP_MEAN, CLIP_STD)(torch.from_numpy(frames).permute(0, 3, 1, 2) / 255)
    assert np.array_equal(stored, expected.half())
