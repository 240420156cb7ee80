import csv
import shutil

import duckdb
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from prep import build_dataset
from tests.built import frames, samples, write_manifest
from tests.commands import prep
from tests.media import write_video
from tests.text.samples import XCLIP, xclip_folder


def scores(out):
    return [
        score
        for (score,) in duckdb.sql(f"SELECT score FROM '{out}/scores/*.parquet' ORDER BY key").fetchall()
    ]


def test_a_clip_model_scores_the_mean_of_the_frames_and_resumes(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(xclip_folder() / name, folder)
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=small, vision_config=small)).eval()
    model.save_pretrained(folder)
    (images := transformers.CLIPImageProcessor()).save_pretrained(folder)
    rows = [(write_video(tmp_path / f"{n}.mp4", first=100 * n), f"video number {n}") for n in range(3)]
    build_dataset(write_manifest(tmp_path / "m.csv", rows), out := tmp_path / "out", frames=2, shard_size=2)
    prep("score", out, "--model", folder)
    (out / "scores/000001.parquet").unlink()
    assert "Scored 1 sample" in prep("score", out, "--model", folder)

    words, expected = transformers.CLIPTokenizer.from_pretrained(folder), []
    for sample in samples(out):
        pixels = images(list(map(Image.fromarray, frames(sample))), return_tensors="pt")
        result = model(**words(sample["captions"], return_tensors="pt"), **pixels)
        expected.append(
            torch.cosine_similarity(result.image_embeds.mean(0), result.text_embeds[0], dim=0).item()
        )
    assert scores(out) == pytest.approx(expected, abs=1e-4)
    assert "--replace" in prep("score", out, "--model", XCLIP, status=2)
    assert "Kept 1 of 3" in prep(
        "select", out, tmp_path / "best", "--where", f"score > {max(scores(out)) - 1e-6}"
    )


def test_xclip_scores_swapped_captions_below_true_ones(corpus, tmp_path):
    with (corpus / "clips.csv").open() as file:
        videos, captions = zip(*list(csv.reader(file))[1:], strict=True)
    # Another start keeps a video's two rows from becoming one sample.
    rows = [
        *zip(videos, captions, strict=True),
        *zip(videos, np.roll(captions, 1), [0.001] * 23, strict=True),
    ]
    build_dataset(
        write_manifest(tmp_path / "m.csv", rows), out := tmp_path / "out", "xclip", media_root=corpus
    )
    prep("score", out, "--model", XCLIP)
    true, swapped = np.reshape(scores(out), (2, 23))
    assert (true > swapped).all()
