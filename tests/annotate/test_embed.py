import shutil

import numpy as np
import pytest
import safetensors.torch

from prep import Loader, build_dataset
from prep.dataset.annotations import embeddings
from prep.dataset.reader import DatasetReader
from tests.annotate.tiny import save_model, stored, their_results
from tests.built import frames, samples
from tests.commands import prep_here as prep

KINDS = ["clip", "siglip", "xclip", "dinov2"]


def vectors(out, model=None):
    return np.concatenate(list(embeddings(DatasetReader(out), model and str(model))[1]))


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


def test_half_precision_gives_nearly_the_same_unit_vectors(out, tiny):
    prep("embed", out, "--model", tiny("xclip"), "--precision", "bfloat16")
    found, (expected, _) = vectors(out), their_results(tiny("xclip"), map(frames, samples(out)))
    assert 1e-4 < np.abs(found - expected).max() < 0.1
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, atol=1e-6)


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
