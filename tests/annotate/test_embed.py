import shutil
from collections import Counter

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers as hf
from torch.nn.functional import normalize

import prep as library
from prep import Loader, build_dataset
from prep.annotate.models import inference
from prep.dataset.embeddings import embeddings
from prep.dataset.reader import Selection
from tests.annotate.tiny import save_model, stored, their_results
from tests.built import frames, samples
from tests.commands import prep_here as prep

KINDS = ["clip", "siglip", "xclip", "dinov2"]


def vectors(out, model=None):
    return np.concatenate(list(embeddings(Selection(out), model and str(model))[1]))


def test_each_models_embeddings_are_those_of_transformers_and_stand_side_by_side(out, tiny):
    clips = list(map(frames, samples(out)))
    for kind in KINDS:
        assert "Embedded 7 samples" in prep("embed", out, "--model", tiny(kind), "--batch-size", 2)
    for kind in KINDS:
        expected, _ = their_results(tiny(kind), clips)
        assert np.abs(expected[0] - expected[1]).max() > 0.01
        np.testing.assert_allclose(vectors(out, tiny(kind)), expected, atol=1e-5)
    assert stored(out, "embedding_clip")["key"] == [sample["key"] for sample in samples(out)]


@pytest.mark.parametrize("kind", KINDS)
def test_clips_of_any_length_and_shape_give_evenly_spaced_frames(kind, stored_clips, tiny, tmp_path):
    out, clips = shutil.copytree(stored_clips[0], tmp_path / "out"), stored_clips[1]
    prep("embed", out, "--model", tiny(kind))
    middles = {8: [1, 3, 5, 7], 12: [1, 4, 7, 10], 20: [2, 7, 12, 17]} if kind != "xclip" else {}
    seen = [clip[middles.get(len(clip), slice(None))] for clip in clips]
    np.testing.assert_allclose(vectors(out), their_results(tiny(kind), seen)[0], atol=1e-5)


def test_a_folder_with_new_weights_is_another_model_and_a_moved_one_is_not(out, tmp_path):
    folder = save_model("clip", tmp_path / "first/model")
    prep("embed", out, "--model", folder)
    before = vectors(out)
    (out / "annotations/embedding_model/000001.parquet").unlink()
    folder = shutil.move(folder, tmp_path / "model")
    assert "Embedded 3 samples" in prep("embed", out, "--model", folder)
    assert "name its new folder" in prep("search", out, "a dog", status=2)
    prep("search", out, "a dog", "--model", folder)

    save_model("clip", folder, seed=1)
    assert "--replace" in prep("embed", out, "--model", folder, status=2)
    assert "run `prep embed`" in prep("search", out, "a dog", "--model", folder, status=2)
    assert "Embedded 7 samples" in prep("embed", out, "--model", folder, "--replace")
    assert np.abs(vectors(out) - before).max() > 0.1
    save_model("clip", folder, seed=2)
    assert "has changed" in prep("search", out, "a dog", status=2)
    assert "with other weights" in prep("embed", out, "--model", folder, status=2)


def test_a_model_that_cannot_serve_is_refused(out, tiny, tmp_path):
    assert "must be one of clip" in prep("embed", out, "--model", tiny("smolvlm"), status=2)
    assert "sees only pictures" in prep("score", out, "--model", tiny("dinov2"), status=2)
    assert "device 'tpu7'" in prep("embed", out, "--model", tiny("clip"), "--device", "tpu7", status=2)
    assert "no folder here" in prep("embed", out, "--model", tmp_path / "absent", status=2)
    file = shutil.copytree(tiny("clip"), tmp_path / "model") / "model.safetensors"
    weights = safetensors.torch.load(file.read_bytes())
    weights["visual_projection.weight"][0, 0] = np.nan
    safetensors.torch.save_file(weights, file)
    assert "not numbers" in prep("embed", out, "--model", file.parent, status=1)
    del weights["visual_projection.weight"]
    safetensors.torch.save_file(weights, file)
    assert "lack visual_projection" in prep("embed", out, "--model", file.parent, status=2)
    file.write_bytes(file.read_bytes()[:500])
    assert "cannot load the model" in prep("embed", out, "--model", file.parent, status=2)
    assert not (out / "annotations").exists()


@pytest.mark.parametrize("kind", ["clip", "xclip"])
def test_a_trained_model_gets_the_crop_of_the_processor_saved_with_it(kind, seven_clips, tiny, tmp_path):
    folder, out = shutil.copytree(tiny(kind), tmp_path / "trained"), tmp_path / "out"
    build_dataset(
        seven_clips.parent / "m.csv", out, frames=4, size=48, storage="uint8", tokenizer=str(folder)
    )
    # X-CLIP takes two frames, whatever the processor says.
    Loader(out, 1, crop=32).processor.save_pretrained(folder)
    prep("embed", out, "--model", folder)
    centres = [frames(sample)[:, 8:40, 8:40] for sample in samples(out)]
    np.testing.assert_allclose(vectors(out), their_results(tiny(kind), centres)[0], atol=1e-5)


def test_a_model_of_text_gives_the_mean_of_its_tokens_or_what_its_folder_says(out, tiny, tmp_path):
    model, words = hf.AutoModel.from_pretrained(tiny("bert")), hf.AutoTokenizer.from_pretrained(tiny("bert"))
    tokens = [
        model(**words(text, return_tensors="pt"))[0][0].detach()
        for one in samples(out)
        for text in one["captions"]
    ]
    (first := shutil.copytree(tiny("bert"), tmp_path / "first") / "pool").mkdir()
    (first / "config.json").write_text('{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}')
    (first.parent / "modules.json").write_text(
        '[{"path": "pool", "type": "sentence_transformers.models.Pooling"}]'
    )
    for folder, expected in (
        (tiny("bert"), [one.mean(0) for one in tokens]),
        (first.parent, [one[0] for one in tokens]),
    ):
        prep("embed", out, "--model", folder, "--captions", "caption")
        found = np.concatenate(stored(out, f"text_{folder.name}")["_text_embeddings"])
        np.testing.assert_allclose(found, normalize(torch.stack(expected)), atol=1e-5)
    assert "reads only text" in prep("embed", out, "--model", tiny("bert"), status=2)
    assert "Would keep 7" in prep("select", out, "--dry-run", "--where", "true")


def test_a_repeated_frame_or_caption_goes_through_the_model_once(out, tiny, monkeypatch):
    counts = Counter()
    for method, name in (("get_image_features", "pixel_values"), ("get_text_features", "input_ids")):
        theirs = getattr(hf.CLIPModel, method)

        def counting(model, theirs=theirs, name=name, **inputs):
            counts[name] += len(inputs[name])
            return theirs(model, **inputs)

        monkeypatch.setattr(hf.CLIPModel, method, counting)
    prep("score", out, "--model", tiny("clip"))
    assert counts == {
        "pixel_values": 6 * 4,
        "input_ids": 9,
    }  # Of 7 clips and 10 captions, one each is a copy.


def test_models_run_under_tf32_and_leave_it_as_it_was(out, tiny):
    backends = torch.backends
    settings = backends, backends.cudnn, backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul
    data, original = library.open(out), [one.fp32_precision for one in settings]
    try:
        hf.utils.import_utils.enable_tf32(True)
        before = [one.fp32_precision for one in settings]
        for verb in (data.embed, data.score, data.eval):
            verb(tiny("clip"))
        data.caption(tiny("smolvlm"), max_tokens=1, limit=1)
        with inference(torch.device("cpu")):
            assert {one.fp32_precision for one in settings} == {"ieee"}
        assert [one.fp32_precision for one in settings] == before
    finally:
        backends.fp32_precision = original[0]
    assert [one.fp32_precision for one in settings] == original  # None has stopped following the first.
