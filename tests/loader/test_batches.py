"""The paths that are meant for a GPU. All but streams, pinning and nvJPEG also run on the CPU."""

import pytest
import torch
from torchvision.transforms import v2

import prep
from prep.loader.batches import DeviceBatches
from tests.loader.clips import EVERYTHING, assert_same
from tests.loader.numbered import members, write_numbered

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
AUGMENTED = {"crop": 40, "flip": True, "frames": 3}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("storage", ["jpeg", "uint8", "float16"])
def test_normalizing_on_the_device_gives_the_same_batches(stored, storage, workers, device):
    loader = prep.Loader(stored[storage], 5, device=device, num_workers=workers, **AUGMENTED)
    if device == "cpu":
        loader._batches = DeviceBatches(loader._items, torch.device("cpu"))
    for batch, wanted in zip(loader, prep.Loader(stored[storage], 5, **AUGMENTED), strict=True):
        for name in ("pixel_values", "input_ids"):
            assert batch[name].device.type == device
            assert batch[name].is_contiguous()
            assert torch.equal(batch[name].cpu(), wanted[name])


@pytest.mark.parametrize("device", DEVICES)
def test_decoding_on_the_device(stored, device):
    loader = prep.Loader(stored["jpeg"], 5, device=device, num_workers=2, decode_on_device=True, **AUGMENTED)
    for batch, wanted in zip(loader, prep.Loader(stored["jpeg"], 5, **AUGMENTED), strict=True):
        assert batch["keys"] == wanted["keys"]
        # nvJPEG upsamples chroma its own way. Another frame, crop or flip would be off by 0.2 or more.
        error = (batch["pixel_values"].cpu() - wanted["pixel_values"]).abs().mean((2, 3, 4)).max()
        assert error <= (0.1 if device == "cuda" else 0.001)


@pytest.mark.parametrize("device", DEVICES)
def test_a_jpeg_that_the_device_refuses_is_named(tmp_path, device):
    def make(sample, *rest):
        return members(sample, *rest) | ({"002.jpg": b"?" * 99} if sample == 1 else {})

    write_numbered(tmp_path, 3, "jpeg", make=make)
    with pytest.raises(prep.DatasetError, match="sample 000000001_0000 has a bad JPEG"):
        list(prep.Loader(tmp_path, 3, device=device, decode_on_device=True))


@pytest.mark.parametrize("device", DEVICES)
def test_a_mixture_with_every_option_arrives_on_the_device(clips, images, device):
    options = EVERYTHING | {"transform": v2.ColorJitter(0.5), "audio": 2000, "all_captions": True, "fps": 4}
    options |= {"columns": ["label", "source"], "num_workers": 2}
    loader = prep.Loader({clips: 1, images: 1}, 3, device=device, **options)
    if device == "cpu":
        loader._batches = DeviceBatches(loader._items, torch.device("cpu"))
    for batch, wanted in zip(loader, prep.Loader({clips: 1, images: 1}, 3, **options), strict=True):
        tensors = [*filter(torch.is_tensor, batch.values()), *batch["all_input_ids"]]
        assert {tensor.device.type for tensor in tensors} == {device}
        assert_same(batch, wanted)


@pytest.mark.parametrize("device", DEVICES)
def test_the_device_decodes_and_augments_frames_of_any_shape(built, device):
    options = EVERYTHING | {"fps": 8, "transform": v2.RandomRotation(90), "num_workers": 2}
    (batch,) = prep.Loader(built / "jpegs", 4, device=device, decode_on_device=True, **options)
    (wanted,) = prep.Loader(built / "jpegs", 4, **options)
    assert torch.equal(batch["timestamps"].cpu(), wanted["timestamps"])
    error = (batch["pixel_values"].cpu() - wanted["pixel_values"]).abs().mean((2, 3, 4)).max()
    assert error <= (0.1 if device == "cuda" else 0.001)


@pytest.mark.gpu
def test_noise_that_is_drawn_on_the_device_is_seeded(built):
    noise = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.GaussianNoise()])
    loader = prep.Loader(built / "jpegs", 4, device="cuda", decode_on_device=True, transform=noise)
    before = torch.cuda.get_rng_state()
    (first,) = loader
    loader.set_epoch(0)
    assert_same(first, *loader)
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_an_empty_batch_on_the_device(stored):
    place = {"rank": 23, "world_size": 24, "evaluate": True}
    (batch,) = prep.Loader(stored["jpeg"], 1, decode_on_device=True, **place)
    assert batch["pixel_values"].shape == (0, 4, 3, 48, 48)


def test_a_device_that_is_not_cuda(out):
    batch = next(iter(prep.Loader(out, 2, device="meta")))
    assert batch["pixel_values"].is_meta
    assert batch["input_ids"].is_meta


@pytest.mark.gpu
def test_a_slow_consumer_on_its_own_stream_sees_each_batch_whole(out):
    copies = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in prep.Loader(out, 2, device="cuda", num_workers=2):
            torch.cuda._sleep(10**8)  # the loader now runs far ahead of the kernels that read its memory
            copies.append((batch["pixel_values"].clone(), batch["input_ids"].clone()))
    torch.cuda.synchronize()
    for (pixels, ids), wanted in zip(copies, prep.Loader(out, 2), strict=True):
        assert torch.equal(pixels.cpu(), wanted["pixel_values"])
        assert torch.equal(ids.cpu(), wanted["input_ids"])
