"""The paths that are meant for a GPU. All but streams, pinning and nvJPEG also run on the CPU."""

import pytest
import torch

import prep
from prep.dataset.reader import DatasetReader
from prep.loader.batches import DeviceBatches
from prep.loader.decode import SampleDecoder
from tests.loader.numbered import members, write_numbered

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
AUGMENTED = {"crop": 40, "flip": True, "frames": 3}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("storage", ["jpeg", "uint8", "float16"])
def test_normalizing_on_the_device_gives_the_same_batches(stored, storage, workers, device):
    loader = prep.Loader(stored[storage], 5, device=device, num_workers=workers, **AUGMENTED)
    if device == "cpu":
        decoder = SampleDecoder(DatasetReader(stored[storage]).info.recipe, torch.float32)
        loader._batches = DeviceBatches(decoder, 3, 40, torch.device("cpu"))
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
