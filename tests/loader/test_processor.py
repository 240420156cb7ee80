"""A loader's processor makes from source files what the loader's evaluation makes from shards."""

import json
import pickle

import pytest
import torch
import transformers
from torchvision.transforms import v2

import prep
from tests.loader.clips import FPS, SOURCES, pictures, shown
from tests.media import paint, psnr
from tests.text.samples import xclip_folder


def served(processor, built):
    videos = [built / name for name, *_ in SOURCES]
    spans = [(start or None, end or None) for _, start, end in SOURCES]
    return processor([f"clip {number}" for number in range(4)], videos=videos, spans=spans)


@pytest.fixture(scope="module")
def arrays(built, tmp_path_factory):
    out = tmp_path_factory.mktemp("arrays")
    prep.build_dataset(built / "videos.csv", out, storage="uint8", size=64, frames=7, workers=1)
    return out


@pytest.mark.parametrize(
    "options", [{}, {"frames": 3, "crop": 51}, {"crop": 20, "scale": (0.5, 1)}, {"frames": 4, "fps": 3}]
)
def test_exact_storage_gives_the_same_values(built, arrays, tmp_path, options):
    (batch,) = prep.Loader(arrays, 4, evaluate=True, **options)
    prep.Loader(arrays, 4, flip=True, **options).processor.save_pretrained(tmp_path)
    inputs = served(processor := prep.Processor.from_pretrained(tmp_path), built)
    assert torch.equal(inputs["pixel_values"], batch["pixel_values"])
    assert torch.equal(inputs["input_ids"], batch["input_ids"])
    assert (processor.recipe.frames, 3, processor.recipe.size) == batch["pixel_values"].shape[1:4]


@pytest.mark.parametrize("options", [{"frames": 5, "crop": 61}, {"frames": 4, "fps": 3}, None])
@pytest.mark.parametrize("name", ["clips", "jpegs"])
def test_lossy_storage_gives_the_same_frames_and_crop(built, name, options):
    (batch,) = loader = prep.Loader(built / name, 4, evaluate=True, **options or {})
    processor = loader.processor if options else prep.Processor.from_pretrained(built / name)
    inputs = served(pickle.loads(pickle.dumps(processor)), built)
    for ours, stored in zip(inputs["pixel_values"], batch["pixel_values"], strict=True):
        assert shown(ours) == shown(stored)
        ours, stored = pictures(ours), pictures(stored)
        assert psnr(ours, stored) > 25 > 24 > max(psnr(ours.roll(1, axis), stored) for axis in (2, 3))


@pytest.mark.parametrize("options", [{}, {"frames": 4, "fps": 3}])
def test_frames_in_memory_are_chosen_as_a_files_are(clips, options):
    loader = prep.Loader(clips, 4, evaluate=True, **options)
    whole = torch.stack([torch.from_numpy(paint(number, 96, 144)) for number in range(2 * FPS)])
    inputs = loader.processor(videos=prep.Frames(whole, layout="THWC", fps=FPS))
    assert shown(inputs["pixel_values"][0]) == shown(next(iter(loader))["pixel_values"][1])


def test_a_video_too_long_to_store_is_served(built, monkeypatch):
    monkeypatch.setattr("prep.video.sampling.MAX_STORED_FRAMES", 10)
    processor = prep.Processor(prep.Recipe(storage="mp4", resize="keep", size=48, frames=2))
    assert shown(processor(videos=built / "silent.mp4")["pixel_values"][0]) == [36, 108]


def test_a_mixtures_processor_fits_images_as_their_own_dataset_did(built, clips, images, tmp_path):
    (batch,) = loader = prep.Loader({images: 1, clips: 1}, 7, evaluate=True, crop=48)
    loader.processor.save_pretrained(tmp_path)
    processor = prep.Processor.from_pretrained(tmp_path)
    stills = processor(images=[built / f"{number}.png" for number in range(3)])
    assert torch.equal(stills["pixel_values"], batch["pixel_values"][:3, 0])
    assert psnr(pictures(served(processor, built)["pixel_values"]), pictures(batch["pixel_values"][3:])) > 25


def test_replaced_settings_hold_over_a_saved_view(built, arrays, tmp_path):
    prep.Dataset(arrays, frames=2, crop=32).processor.save_pretrained(tmp_path)
    replaced = prep.Processor.from_pretrained(tmp_path, frames=9, size=80)
    torch.testing.assert_close(
        served(replaced, built), served(prep.Processor(prep.Recipe(frames=9, size=80)), built)
    )
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"view": {"stored": {"size": 8}}}))
    with pytest.raises(prep.UsageError, match=r"has the view .* smaller than size, 32"):
        prep.Processor.from_pretrained(tmp_path)


def test_a_transform_that_changes_the_shape_leaves_no_processor(clips):
    with pytest.raises(prep.UsageError, match="choose the shape with crop and frames"):
        _ = prep.stream(clips, transform=v2.Resize(20)).processor


@pytest.mark.parametrize("tokenizer", ["the loader's", "transformers'"])
def test_auto_processor_loads_a_saved_one(built, clips, tmp_path, monkeypatch, tokenizer):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    processor = prep.Loader(clips, 1, frames=3, fps=2, crop=40).processor
    if tokenizer == "transformers'":
        processor = prep.Processor.from_pretrained(xclip_folder(), size=32)
    transformers.XCLIPConfig().save_pretrained(folder := tmp_path / "model")
    processor.save_pretrained(folder)
    loaded = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    torch.testing.assert_close(served(loaded, built), served(processor, built), rtol=0, atol=0)
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
