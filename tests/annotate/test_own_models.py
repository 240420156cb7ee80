"""Models of open_clip, and model objects."""

import json
import os
import shutil

import numpy as np
import open_clip
import pyarrow.parquet as pq
import pytest
import torch
from open_clip_train.metrics import get_clip_metrics
from PIL import Image
from torch.nn.functional import normalize

import prep
from tests.annotate.tiny import stored
from tests.built import frames, samples, write_manifest
from tests.commands import prep_here

CONFIG = {
    "embed_dim": 8,
    "vision_cfg": {"image_size": 32, "layers": 1, "width": 16, "head_width": 8, "patch_size": 8},
    "text_cfg": {"context_length": 12, "width": 16, "heads": 2, "layers": 1},
}
PICTURES = {"mean": [0.4, 0.5, 0.6], "std": [0.5, 0.4, 0.3], "interpolation": "bilinear"}
CLASSES = ["dog", "cat", "boat"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for at in range(20):
        Image.fromarray(random.integers(256, size=(3, 3, 3), dtype=np.uint8)).resize((48, 48)).save(
            folder / f"{at}.png"
        )
    rows = [(f"{at}.png", f"Picture number {at}", CLASSES[at % 3]) for at in range(20)]
    source = write_manifest(folder / "m.csv", rows, ("image", "caption", "label"))
    prep.build_dataset(source, folder / "out", size=48, storage="uint8", shard_size=8, workers=1)
    return folder / "out"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder as open_clip publishes one, and the same model as its training leaves it."""
    folder = tmp_path_factory.mktemp("open_clip")
    (folder / "tiny-test.json").write_text(json.dumps(CONFIG))
    open_clip.add_model_config(folder / "tiny-test.json")
    torch.manual_seed(0)
    settings = {f"image_{key}": value for key, value in PICTURES.items()} | {"force_quick_gelu": True}
    model, _, transform = open_clip.create_model_and_transforms("tiny-test", **settings)
    for name in ("saved", "run/checkpoints"):
        (folder / name).mkdir(parents=True)
    config = {"model_cfg": CONFIG | {"quick_gelu": True}, "preprocess_cfg": PICTURES}
    (folder / "saved/open_clip_config.json").write_text(json.dumps(config))
    torch.save(model.state_dict(), folder / "saved/open_clip_pytorch_model.bin")
    weights = {f"module.{key}": value for key, value in model.state_dict().items()}
    torch.save({"epoch": 1, "state_dict": weights}, folder / "run/checkpoints/epoch_1.pt")
    arguments = settings | {"model": "tiny-test", "pretrained": "", "force_image_size": None}
    (folder / "run/params.txt").write_text("".join(f"{key}: {value}\n" for key, value in arguments.items()))
    return folder, model.eval(), transform


@pytest.mark.parametrize(
    "name", ["saved", "run/checkpoints/epoch_1.pt", "tiny-test:run/checkpoints/epoch_1.pt"]
)
@torch.no_grad()
def test_figures_are_those_of_open_clips_own_code(name, trained, photos, tmp_path, monkeypatch):
    (folder, model, transform), found = trained, samples(photos)
    words, templates = open_clip.get_tokenizer("tiny-test"), ["a photo of a {}.", "{}", "itap of my {}"]
    images = model.encode_image(
        torch.stack([transform(Image.fromarray(frames(one)[0])) for one in found]), True
    )
    texts = model.encode_text(words([one["captions"][0] for one in found]), True)
    theirs = get_clip_metrics(images, texts, torch.tensor(1.0))
    logits = images @ open_clip.build_zero_shot_classifier(model, words, CLASSES, templates)
    monkeypatch.chdir(folder)
    data = prep.open(shutil.copytree(photos, tmp_path / "out"))

    ours = data.eval(name, classify="label", template=templates, ranks=tmp_path / "ranks.parquet")
    for task, prefix in (("text_to_video", "text_to_image"), ("video_to_text", "image_to_text")):
        for figure, other in (("recall@1", "R@1"), ("recall@5", "R@5"), ("mean_rank", "mean_rank")):
            assert ours[task][figure] == pytest.approx(theirs[f"{prefix}_{other}"])
    own = logits[range(20), np.arange(20) % 3]
    assert (
        pq.read_table(tmp_path / "ranks.parquet")["rank"].to_pylist()[-20:]
        == (logits >= own[:, None]).sum(1).tolist()
    )
    data.embed(name)
    np.testing.assert_allclose(data.embeddings(), images, atol=1e-5)
    monkeypatch.chdir(tmp_path)
    assert data.search("Picture number 0", top=1)[0]["similarity"] == pytest.approx(
        (images @ texts[0]).max().item(), abs=1e-5
    )


class Planted:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_model_without_its_weights_is_refused_and_a_checkpoint_runs_nothing(trained, photos, tmp_path):
    torch.save({"state_dict": Planted(tmp_path / "ran")}, tmp_path / "code.pt")
    torch.save({"other": torch.ones(1)}, tmp_path / "other.pt")
    (tmp_path / "empty.pt").touch()
    shutil.copytree(trained[0] / "saved", tmp_path / "bare", ignore=shutil.ignore_patterns("*.bin"))
    for name, cause in {
        f"tiny-test:{tmp_path}/code.pt": "more than weights",
        f"tiny-test:{tmp_path}/other.pt": "another architecture",
        f"tiny-test:{tmp_path}/empty.pt": "cannot load",
        tmp_path / "other.pt": "name that too",
        tmp_path / "bare": "could not be loaded",
        "ViT-B-32": "laion2b_s34b_b79k",
        "ViT-Z-1:openai": "no architecture",
    }.items():
        printed = prep_here("eval", photos, "--model", name, status=2)
        assert cause in printed.splitlines()[-1]
    assert not (tmp_path / "ran").exists()


class ImageModel(torch.nn.Module):
    def __init__(self, size=48):
        super().__init__()
        layers = (
            torch.nn.Flatten(),
            torch.nn.Linear(3 * size**2, 8),
            torch.nn.BatchNorm1d(8),
            torch.nn.Dropout(),
        )
        self.see, self.words = torch.nn.Sequential(*layers), torch.nn.EmbeddingBag(50_000, 8)

    def encode_image(self, pixels):
        return self.see(pixels)

    def encode_text(self, ids):
        return self.words(ids)


class VideoModel(ImageModel):
    def encode_video(self, clips):
        return self.see((clips * torch.arange(clips.shape[1])[:, None, None, None]).mean(1))


@torch.no_grad()
def through_the_loader(model, loader):
    [batch] = loader
    clips = batch["pixel_values"]
    if hasattr(model.eval(), "encode_video"):
        seen = model.encode_video(clips)
    else:
        seen = torch.stack([normalize(model.encode_image(clip)).mean(0) for clip in clips])
    return normalize(seen), normalize(model.encode_text(batch["input_ids"]))


@pytest.mark.parametrize("kind", [ImageModel, VideoModel])
@pytest.mark.parametrize("view", [{}, {"crop": 32, "frames": 2}])
def test_a_model_object_gets_what_the_loader_gives(kind, view, stored_clips, out, tmp_path):
    for folder in (shutil.copytree(stored_clips[0], tmp_path / "clips"), out):
        data, model = prep.open(folder), kind(view.get("crop", 48))
        loader = prep.Loader(folder, 8, evaluate=True, **view)
        given = {"processor": loader.processor} if view else {}
        data.embed(model, name="mine", **given)
        data.score(model, **given)
        seen, read = through_the_loader(model, loader)
        np.testing.assert_allclose(data.embeddings("mine"), seen, atol=1e-5)
        firsts = [row[0]["score"] for row in stored(folder, "score")["_captions"]]
        np.testing.assert_allclose(firsts, (seen * read).sum(1), atol=1e-5)
        assert len(data.search("a dog", model=model, top=2, **given)) == 2


def test_vectors_are_found_by_their_model_object_and_not_taken_for_those_of_another_square(out):
    data, model = prep.open(out), ImageModel(32)
    cropped, resized = (prep.Loader(out, 2, crop=32, scale=scale).processor for scale in (None, (0.5, 1)))
    data.embed(model, processor=cropped)
    with pytest.raises(prep.UsageError, match="--replace"):
        data.embed(model, processor=resized)
    data.embed(model := ImageModel(), name="plain")
    np.testing.assert_array_equal(data.embeddings(model), data.embeddings("plain"))


def test_training_goes_on_as_if_nothing_had_happened(out):
    data, model = prep.open(out), ImageModel()
    model.see[3].eval()
    modes, state = (
        [one.training for one in model.modules()],
        {k: v.clone() for k, v in model.state_dict().items()},
    )
    figures, random = data.eval(model), torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        assert data.eval(model) == figures
        data.embed(model, precision="bfloat16")
        torch.testing.assert_close(model.state_dict(), state)
        loss = model.encode_image(torch.arange(2 * 3 * 48 * 48.0).view(2, 3, 48, 48)).square().sum()
    loss.backward()
    assert model.see[1].weight.grad is not None and torch.equal(torch.get_rng_state(), random)
    assert [one.training for one in model.modules()] == modes
    with pytest.raises(prep.UsageError, match="with other weights"):  # The step changed its running mean.
        data.embed(model)


def test_an_object_that_is_no_such_model_is_refused(seven_clips):
    data, wrong, wide = prep.open(seven_clips), ImageModel(32), ImageModel()
    wide.words = torch.nn.EmbeddingBag(50_000, 9)
    for model, cause in (
        (torch.nn.Linear(1, 1), "encode_text and"),
        (wrong, "fails on"),
        (wide, "of 9 values"),
    ):
        with pytest.raises(prep.UsageError, match=cause):
            data.eval(model)
        assert model.training
