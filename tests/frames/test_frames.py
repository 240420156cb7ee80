import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from prep import Frames, UsageError, VideoReader
from tests.media import paint, psnr, read_number
from tests.references import ffmpeg_frames

CLIP = np.stack([paint(number) for number in range(4)])


def test_the_range_is_declared_and_never_guessed():
    bright = Frames(torch.full((1, 3, 2, 4, 4), 0.5), layout="BCTHW", value_range=(-1, 1))
    assert bright.finalize(encoding="uint8").frames.flatten()[0] == 191
    data = torch.tensor([0.5, 1.0, 1.02], dtype=torch.bfloat16).reshape(1, 1, 1, 3)
    overshoot = Frames(data, layout="THWC", value_range=(0, 1))
    assert overshoot.finalize(encoding="uint8").frames.flatten().tolist() == [128, 255, 255]


def test_normalized_frames_come_back_as_the_bytes_they_were():
    mean, std = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)
    data = ((CLIP / 255 - mean) / std).astype(np.float32).transpose(3, 0, 1, 2)
    frames = Frames(data, layout="CTHW", value_range="normalized", mean=mean, std=std, fps=4)
    pixels, metadata = frames.finalize("pt", layout="THWC", encoding="uint8")
    assert np.array_equal(pixels, CLIP)
    assert metadata["timestamps"] == (0, 0.25, 0.5, 0.75)
    assert [read_number(image) for image in frames.finalize("pil").frames] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        (CLIP / 255, {"layout": "THWC"}, "never guessed"),
        (CLIP, {"layout": "BTHWC"}, "5 axes"),
        (CLIP, {"layout": "TCHW"}, "96 channels"),
        (CLIP, {"layout": "THWC", "value_range": (0, 1)}, "uint8"),
        (CLIP, {"layout": "THWC", "timestamps": [0, 1]}, "2 timestamps for 4"),
        (CLIP / 255, {"layout": "THWC", "value_range": "normalized"}, "mean and a std"),
    ],
)
def test_validated_when_made(data, arguments, message):
    with pytest.raises(UsageError, match=message):
        Frames(data, **arguments)


def test_finalize_refuses_by_name():
    frames = Frames(CLIP, layout="THWC")
    with pytest.raises(UsageError, match="'upscale'"):
        frames.with_step("upscale").finalize()
    with pytest.raises(UsageError, match="'pil' is always uint8"):
        frames.finalize("pil", encoding="float")


def test_a_learned_model_sees_unit_range_and_the_declared_range_is_restored():
    data, seen = torch.tensor([-1.0, 1.0]).reshape(2, 1, 1, 1), []

    def model(first, second, time):
        seen.append((first.item(), second.item(), time))
        return first + time * (second - first)

    frames = Frames(data, layout="THWC", value_range=(-1, 1), fps=10).with_step(
        "interpolate", exp=2, model=model
    )
    pixels, metadata = frames.finalize()
    assert seen == [(0, 1, 0.25), (0, 1, 0.5), (0, 1, 0.75)]
    assert pixels.flatten().tolist() == [-1, -0.5, 0, 0.5, 1, 1, 1, 1]
    assert (metadata["fps"], metadata["fps_multiplier"]) == (40, 4)
    assert metadata["synthetic"] == (False, True, True, True) * 2


def test_interpolation_beats_blending_on_frames_held_out_of_real_clips(corpus):
    gains = []
    for name in (
        "dog_720p.mp4",
        "boat.mp4",
        "yoga.mp4",
        "coffee_720p.mp4",
        "basketball_ucf.avi",
        "flower.webm",
    ):
        first, held_out, last = VideoReader(corpus / "clips" / name, size=224)[[40, 42, 44]].numpy()
        made = Frames(np.stack([first, last]), layout="THWC").with_step("interpolate").finalize().frames[1]
        gains.append(psnr(made, held_out) - psnr(first / 2 + last / 2, held_out))
    assert np.mean(gains) > 1.5
    assert min(gains) > -0.3


def test_saved_files_play_the_same_frames(tmp_path):
    frames = Frames(CLIP, layout="THWC", fps=10)
    frames.save(tmp_path / "a.mp4")
    frames.save(tmp_path / "a.gif")
    assert psnr(np.stack(ffmpeg_frames(tmp_path / "a.mp4", range(4))), CLIP) > 30
    with Image.open(tmp_path / "a.gif") as gif:
        shown = [(read_number(im.convert("RGB")), im.info["duration"]) for im in ImageSequence.Iterator(gif)]
    assert shown == [(number, 100) for number in range(4)]
