"""Real models, from the hub and as transformers saves them, against transformers' own preprocessing."""

import json
import pickle
import shutil

import pytest
import torch
import transformers
from PIL import Image

from prep import Loader, Processor, UsageError, build_dataset
from tests.built import samples
from tests.media import paint
from tests.references import ffmpeg_frames
from tests.text.samples import ODD, PLAIN, scrambled
from tests.text.transformers_models import (
    SIGLIP,
    SIGLIP2,
    XCLIP,
    real_model,
    saved_by_transformers,
    their_inputs,
)

CAPTIONS = [*PLAIN, *ODD, "1/2 a cup and/or <b>more</b>", "- (a dash) first", *scrambled(300)]
PICTURES = [Image.fromarray(paint(number, 131, 97)) for number in range(8)]


@pytest.mark.parametrize("hub_id", [XCLIP, SIGLIP, SIGLIP2])
@pytest.mark.parametrize("place", ["hub", "saved"])
def test_ids_and_pixels_are_those_of_transformers(hub_id, place):
    processor = Processor.from_pretrained(hub_id if place == "hub" else saved_by_transformers(hub_id))
    ours = processor(CAPTIONS, **{"videos" if hub_id == XCLIP else "images": PICTURES})
    theirs = their_inputs(hub_id, CAPTIONS, PICTURES)
    assert ours.keys() == theirs.keys()
    assert ("attention_mask" in ours) == (hub_id == XCLIP)
    torch.testing.assert_close(dict(ours), theirs, rtol=0, atol=1e-6)


def test_siglips_sentencepiece_model_survives_a_build_saving_and_pickling(tmp_path):
    folder = saved_by_transformers(SIGLIP)
    assert not (folder / "tokenizer.json").exists()
    PICTURES[0].save(tmp_path / "a.png")
    (tmp_path / "m.csv").write_text(f"image,caption\na.png,{PLAIN[0]}\n")
    build_dataset(tmp_path / "m.csv", out := tmp_path / "out", tokenizer=str(folder), storage="uint8")
    [batch], theirs = Loader(out, 1), their_inputs(SIGLIP, PLAIN[:1], PICTURES[:1])
    assert torch.equal(batch["input_ids"], theirs["input_ids"])
    torch.testing.assert_close(batch["pixel_values"][0], theirs["pixel_values"], rtol=0, atol=1e-6)

    Processor.from_pretrained(out).save_pretrained(tmp_path / "again")
    copy = pickle.loads(pickle.dumps(Processor.from_pretrained(tmp_path / "again")))
    assert copy(PLAIN[0]).keys() == {"input_ids"}
    assert torch.equal(copy(PLAIN[0])["input_ids"], theirs["input_ids"])
    assert copy.decode_text(theirs["input_ids"]) == ["a man is playing the guitar on stage"]


@pytest.mark.parametrize("stated", [16, 64, int(1e30)])
def test_a_siglip_processor_saved_without_its_model_pads_to_the_models_length(tmp_path, stated):
    without_model = shutil.ignore_patterns("config.json", "*.safetensors")
    shutil.copytree(saved_by_transformers(SIGLIP), tmp_path, ignore=without_model, dirs_exist_ok=True)
    file = tmp_path / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"model_max_length": stated}))
    assert Processor.from_pretrained(tmp_path)("a dog")["input_ids"].shape == (1, min(stated, 64))

    for damaged in (b"", b"not a model", (tmp_path / "spiece.model").read_bytes()[:1000]):
        (tmp_path / "spiece.model").write_bytes(damaged)
        with pytest.raises(UsageError, match=r"spiece\.model cannot be used"):
            Processor.from_pretrained(tmp_path)


@torch.inference_mode()
def test_xclip_sees_in_our_shards_what_it_sees_after_its_own_preprocessing(corpus, tmp_path):
    build_dataset(corpus / "clips.csv", tmp_path, "xclip")
    model, theirs = real_model(XCLIP), transformers.AutoImageProcessor.from_pretrained(XCLIP)
    batches = list(Loader(tmp_path, batch_size=1, evaluate=True))
    cosines = []
    for number, (sample, batch) in enumerate(zip(samples(tmp_path), batches, strict=True)):
        frames = ffmpeg_frames(corpus / sample["source"], sample["frame_indices"], "scale=iw*sar:ih")
        pixels = torch.cat([batch["pixel_values"], theirs(frames, return_tensors="pt")["pixel_values"]])
        own_and_swapped = torch.cat([batch["input_ids"], batches[number - 1]["input_ids"]])
        output = model(input_ids=own_and_swapped, pixel_values=pixels)
        assert output.logits_per_video[0].argmax() == 0, sample["source"]
        cosines.append(float(torch.cosine_similarity(*output.video_embeds, dim=0)))
    assert len(cosines) == 23
    assert sum(cosines) / 23 >= 0.99

    inputs = Processor.from_pretrained(XCLIP)(["a dog in snow", "yoga"], videos=corpus / "clips/snow_dog.mp4")
    assert model(**inputs).logits_per_video.argmax() == 0
