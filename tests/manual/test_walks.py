"""The two walks, on generated media and tiny random models."""

import json
import re
from pathlib import Path

import av
import numpy as np
import open_clip
import pytest
import torch
from PIL import Image

import prep
from tests.annotate.tiny import WORDS, save_model
from tests.built import rejected, samples
from tests.pages import run_page


@pytest.fixture(autouse=True)
def readers_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def noise(seed):
    """Coarse, so that only pictures with the same seed are copies."""
    return np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)


def write_scenes(path, *seeds):
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 4, {"preset": "ultrafast"}, width=64, height=48)
        for seed in np.repeat(seeds, 5):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(noise(seed), "rgb24")))
        file.mux(stream.encode())


def write_drawing(name, seed, title):
    png, svg = (Path(f"openclipart/{kind}/{name}.{kind}") for kind in ("png", "svg"))
    for file in (png, svg):
        file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise(seed)).save(png)
    svg.write_text(f"<svg><dc:title>{title}</dc:title><dc:title>Its author</dc:title></svg>")


def save_open_clip(folder):
    """It takes the pixels and tokens of the tiny SigLIP."""
    vision = {"image_size": 32, "layers": 1, "width": 16, "head_width": 8, "patch_size": 8}
    text = {"context_length": 12, "vocab_size": 64, "width": 16, "heads": 2, "layers": 1}
    config = {"embed_dim": 8, "init_logit_bias": -10, "vision_cfg": vision, "text_cfg": text}
    folder.mkdir()
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    torch.save(weights := open_clip.CLIP(**config).state_dict(), folder / "open_clip_pytorch_model.bin")
    return weights


def column(name, dataset):
    """By each sample's file, and for a later clip of it by its key."""
    found = {}
    for row in prep.open(dataset).table.to_pylist():
        found[Path(row["source"]).stem + row["key"][-5:].removesuffix("_0000")] = row[name]
    return found


def test_photos(tmp_path):
    for n in range(24):
        write_drawing(f"{'ab'[n % 2]}/deep/{n}", n, f"{WORDS[n % 12]} &amp; {WORDS[n // 12]}")
    write_drawing("a/copy", 0, "a copy")
    write_drawing("a/untitled", 24, "")
    siglip, dinov2, bert = (save_model(kind, tmp_path / kind) for kind in ("siglip", "dinov2", "bert"))
    before = save_open_clip(tmp_path / "model")
    smaller = {
        "/usr/share/openclipart": tmp_path / "openclipart",
        "--config siglip": f"--config siglip --tokenizer {siglip}",
        "google/siglip-base-patch16-224": siglip,
        "--test test": f"--test test --model {dinov2} --text-model {bert} --steps 2 --seeds 2",
        "hf-hub:timm/ViT-B-16-SigLIP": "local-dir:model",
        "batch_size=16": "batch_size=4",
    }
    steps = run_page("docs/photos.md", replacing=smaller, names=(names := {}))

    assert column("caption", "raw")["13"] == "video & video"
    assert [Path(row["source"]).stem for row in rejected(Path("raw"))] == ["untitled"]
    assert len(column("key", "unique").keys() & {"0", "copy"}) == 1 and len(prep.open("unique")) == 24
    scores, tested = column("score", "train"), column("key", "test")
    assert len(scores.keys() | tested.keys()) == len(scores) + len(tested) == 20
    assert set(column("key", "best")) == set(sorted(scores, key=scores.get)[round(0.2 * len(scores)) :])
    assert names["images"].shape == (4, 3, 32, 32)
    changed = {key for key, after in torch.load("clipart.pt").items() if not after.equal(before[key])}
    assert changed and not any(key.startswith("visual") for key in changed)
    printed = "".join(step.printed for step in steps).replace(str(tmp_path), "")
    assert "pixel_values[:, 0]" in printed and "best" in steps[-2].printed
    assert not re.findall(r".*\b(?:clips?|videos?)\b.*", printed)


def test_videos(tmp_path):
    Path("footage").mkdir()
    for n in range(10):
        write_scenes(f"footage/{n}.mp4", n)
    write_scenes("footage/scenes.mp4", 10, 11)
    write_scenes("footage/copy.mp4", 0)
    Path("footage/broken.mp4").write_bytes(Path("footage/0.mp4").read_bytes()[:200])
    xclip, smolvlm = (save_model(kind, tmp_path / kind) for kind in ("xclip", "smolvlm"))
    smaller = {
        "--max-clip 10 --config xclip": f"--max-clip 10 --config xclip --tokenizer {xclip}",
        "microsoft/xclip-base-patch32": xclip,
        "HuggingFaceTB/SmolVLM2-256M-Video-Instruct": f"{smolvlm} --max-tokens 4",
    }
    steps = run_page("docs/videos.md", replacing=smaller)

    written = column("generated_caption", "raw")
    assert set(written) == {*"0123456789", "scenes", "scenes_0001", "copy"}
    assert [Path(row["source"]).stem for row in rejected(Path("raw"))] == ["broken"]
    assert [one["captions"] for one in samples(Path("captioned"))] == [[text] for text in written.values()]
    tested, good = ({re.sub("copy", "0", name) for name in column("key", one)} for one in ("test", "good"))
    assert tested and not tested & good and len(good) == len(prep.open("good"))
    assert len(good) == round(0.9 * (12 - len(tested)))
    weights = [(folder / "model.safetensors").read_bytes() for folder in (xclip, Path("checkpoint"))]
    assert weights[0] != weights[1]
    assert ["recall@1" in step.printed for step in steps[-2:]] == [True, True]
