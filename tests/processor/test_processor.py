import pickle
import random
import struct

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from prep import Frames, Loader, MediaError, Processor, UsageError, build_dataset
from prep.recipe import CLIP_MEAN, CLIP_STD
from tests.built import write_manifest
from tests.media import paint, write_video
from tests.references import clip_crop


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "a.mp4")


@pytest.mark.parametrize(
    "settings", [{}, {"sampling": "cheapest", "resize": "pad"}, {"sampling": "fps", "fps": 8, "frames": 3}]
)
def test_a_path_gives_what_the_loader_reads_from_a_uint8_shard(video, tmp_path, settings):
    source = write_manifest(tmp_path / "m.csv", [(video, "A dog runs.", 0.25, 1.75)])
    build_dataset(source, out := tmp_path / "out", storage="uint8", size=64, **settings)
    [batch], processor = Loader(out, batch_size=1), Processor.from_pretrained(out)
    for item in (video, str(video), video.read_bytes()):
        inputs = processor("A dog runs.", videos=item, spans=[(0.25, 1.75)])
        assert inputs.keys() == {"input_ids", "pixel_values"}
        assert all(torch.equal(value, batch[name]) for name, value in inputs.items())


def test_every_form_of_an_image_gives_torchvisions_values(tmp_path):
    array, image = paint(3), Image.fromarray(paint(3))
    image.save(tmp_path / "a.png")
    expected = transforms.Normalize(CLIP_MEAN, CLIP_STD)(transforms.ToTensor()(clip_crop(image).copy()))
    forms = [image, array, torch.from_numpy(array).permute(2, 0, 1), tmp_path / "a.png"]
    for form in forms:
        assert torch.equal(Processor()(images=form)["pixel_values"], expected[None])
    assert torch.equal(Processor()(images=forms)["pixel_values"], expected.expand(4, -1, -1, -1))


def test_frames_in_memory_are_sampled_and_their_range_is_never_guessed():
    clip, processor = np.stack([paint(n) for n in range(16)]), Processor()
    expected = processor(images=clip[1::2])["pixel_values"][None]
    signed = torch.from_numpy(clip).permute(3, 0, 1, 2)[None] / 127.5 - 1
    for form in (
        clip,
        list(map(Image.fromarray, clip)),
        [clip],
        Frames(signed, layout="BCTHW", value_range=(-1, 1)),
    ):
        assert torch.equal(processor(videos=form)["pixel_values"], expected)
    with pytest.raises(UsageError, match="Frames"):
        processor(videos=clip / 255)


def test_it_survives_saving_and_pickling_and_leaves_global_random_state_alone(video, tmp_path):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    processor, before = Processor.from_pretrained("english", size=32, sampling="random"), states()
    processor.save_pretrained(tmp_path)
    call = {
        "text": "unbelievably interesting photographs of a small dog that runs through the snow",
        "videos": video,
        "bpe_dropout": 0.3,
    }
    first = processor(**call, seed=1)
    for copy in (Processor.from_pretrained(tmp_path), pickle.loads(pickle.dumps(processor))):
        assert all(torch.equal(value, first[name]) for name, value in copy(**call, seed=1).items())
    assert not any(torch.equal(value, first[name]) for name, value in processor(**call, seed=2).items())
    assert processor.decode_text(first["input_ids"]) == [call["text"]]
    assert processor.decode_text(first["input_ids"][0]) == call["text"]
    assert {value.device.type for value in first.to("meta").values()} == {"meta"}
    assert states() == before


def test_a_bad_file_is_named(video, tmp_path):
    with pytest.raises(MediaError, match=r"absent\.mp4.*does not exist"):
        Processor()(videos=[video, tmp_path / "absent.mp4"])


def test_a_picture_with_faulty_exif_is_turned_as_its_file_is(tmp_path):
    # The orientation is sound, but the resolution is text, so Pillow could not write this EXIF again.
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x112, 3, 1, 3, 0x11A, 2, 4, b"abc\0", 0)
    picture, processor = Image.fromarray(paint(3)), Processor()
    picture.save(tmp_path / "a.png", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    turned, expected = processor(images=[Image.open(tmp_path / "a.png"), picture.rotate(180)])["pixel_values"]
    assert torch.equal(turned, expected)
