import shutil

import duckdb
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from PIL import Image

import prep as library
from prep import build_dataset
from prep.dataset.reader import Selection
from tests.annotate.tiny import save_model, stored, their_results
from tests.built import frames, samples, snapshot, write_manifest
from tests.commands import prep_here as prep
from tests.media import write_video
from tests.servers import http_server
from tests.text.samples import xclip_folder
from tests.text.transformers_models import (
    SIGLIP,
    SIGLIP2,
    XCLIP,
    real_model,
    saved_by_transformers,
    their_inputs,
)


@pytest.fixture(scope="module")
def one_clip(tmp_path_factory):
    """A dataset of one clip with two captions, for X-CLIP's 8 frames and for 1."""
    folder = tmp_path_factory.mktemp("clip")
    video = write_video(folder / "a.mp4")
    source = write_manifest(folder / "m.csv", [(video, "Coloured Bars and/or Squares."), (video, "A Dog")])
    for count in (1, 8):
        build_dataset(source, folder / str(count), frames=count, storage="uint8")
    return folder


def scores(out):
    return [
        score
        for (score,) in duckdb.sql(
            f"SELECT score FROM '{out}/annotations/score/*.parquet' ORDER BY key"
        ).fetchall()
    ]


def test_a_clip_model_scores_the_mean_of_the_frames_and_resumes(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(xclip_folder() / name, folder)
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=small, vision_config=small)).eval()
    model.save_pretrained(folder)
    (images := transformers.CLIPImageProcessor()).save_pretrained(folder)
    rows = [(write_video(tmp_path / f"{n}.mp4", first=100 * n), f"video number {n}") for n in range(3)]
    build_dataset(write_manifest(tmp_path / "m.csv", rows), out := tmp_path / "out", frames=2, shard_size=2)
    prep("score", out, "--model", folder)
    (out / "annotations/score/000001.parquet").unlink()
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


@pytest.mark.parametrize("hub_id", [XCLIP, SIGLIP, SIGLIP2])
def test_a_real_models_embedding_and_score_are_what_transformers_gives(hub_id, one_clip, tmp_path):
    out = shutil.copytree(one_clip / ("8" if hub_id == XCLIP else "1"), tmp_path / "out")
    [sample] = samples(out)
    inputs = their_inputs(hub_id, sample["captions"], list(map(Image.fromarray, frames(sample))))
    with torch.inference_mode():
        output = real_model(hub_id)(**inputs)
    seen = output.video_embeds if hub_id == XCLIP else output.image_embeds
    expected = torch.cosine_similarity(seen, output.text_embeds.reshape(2, -1)).mean().item()
    prep("embed", out, "--model", hub_id, "--name", "seen", "--precision", "float32")
    assert stored(out, "seen")["seen"] == [pytest.approx(seen[0].tolist(), abs=1e-5)]
    for model in (hub_id, saved_by_transformers(hub_id)):
        assert "Scored 1 sample" in prep(
            "score", out, "--model", model, "--replace", "--precision", "float32"
        )
        assert scores(out) == pytest.approx([expected], abs=1e-5)


def test_the_real_dinov2s_embedding_is_what_transformers_gives(one_clip, tmp_path):
    out, hub_id = shutil.copytree(one_clip / "1", tmp_path / "out"), "facebook/dinov2-small"
    prep("embed", out, "--model", hub_id, "--precision", "float32")
    [expected], _ = their_results(hub_id, map(frames, samples(out)))
    assert stored(out, "embedding_dinov2_small")["embedding_dinov2_small"] == [
        pytest.approx(expected, abs=1e-5)
    ]


def test_scores_stand_side_by_side_and_reuse_only_their_own_models_embeddings(out, tiny, no_decoding):
    prep("embed", out, "--model", tiny("xclip"))
    prep("embed", out, "--model", tiny("siglip"))
    prep("score", out, "--model", tiny("clip"))
    prep("score", out, "--model", tiny("xclip"), "--name", "xclip")
    no_decoding()
    prep("score", out, "--model", tiny("siglip"), "--name", "siglip", "--batch-size", 2)
    for name, kind in {"score": "clip", "xclip": "xclip", "siglip": "siglip"}.items():
        expected = [
            their_results(tiny(kind), [frames(one)], one["captions"])[1].mean() for one in samples(out)
        ]
        assert stored(out, name)[name] == pytest.approx(expected, abs=1e-5)
    assert "Would keep 7" in prep("select", out, "--dry-run", "--where", "score + xclip + siglip > -3")


def test_each_caption_of_any_columns_has_a_score_and_a_vector(out, tiny):
    data, found = library.open(out), samples(out)
    data.annotate(
        lambda batch: [None if key < "000000002" else ["red cat", "runs"] for key in batch["keys"]],
        name="more",
    )
    prep("score", out, "--model", tiny("clip"), "--captions", "caption", "more")
    prep("score", out, "--model", tiny("clip"), "--captions", "more", "--name", "other")
    prep("embed", out, "--model", tiny("clip"))
    rows = stored(out, "score")
    for at, (one, seen) in enumerate(zip(found, data.embeddings(), strict=True)):
        texts = [("caption", text) for text in one["captions"]] + [("more", "red cat"), ("more", "runs")] * (
            at > 0
        )
        [cosines] = their_results(tiny("clip"), [frames(one)], [text for _, text in texts])[1]
        assert [(row["column"], row["text"]) for row in rows["_captions"][at]] == texts
        assert [row["score"] for row in rows["_captions"][at]] == pytest.approx(cosines, abs=1e-5)
        assert rows["_text_embeddings"][at] @ seen == pytest.approx(cosines, abs=1e-5)
        assert rows["score"][at] == pytest.approx(cosines.mean(), abs=1e-5)
    assert data.table["other"].is_null().to_pylist() == [True] + [False] * 6

    data.annotate(lambda batch: ["a boat"] * len(batch["keys"]), name="more", replace=True)
    again = "score", out, "--model", tiny("clip"), "--captions", "more", "--name", "other"
    assert "--replace" in prep(*again, status=2)
    assert "not text" in prep("score", out, "--model", "none", "--captions", "fps", status=2)


def test_scores_with_the_first_releases_record_resume_and_later_ones_know_the_weights(out, tmp_path):
    folder = save_model("clip", tmp_path / "model")
    prep("score", out, "--model", folder)
    (out / "scores").mkdir()
    for file, shard in zip(
        sorted((out / "annotations/score").iterdir()), Selection(out).shards[:2], strict=False
    ):
        table = pq.read_table(file, columns=["key", "score"]).replace_schema_metadata()
        for name, value in {"model": str(folder), "shard_sha256": shard.sha256}.items():
            table = table.append_column(name, [[value] * len(table)])
        pq.write_table(table, out / "scores" / file.name)
    shutil.rmtree(out / "annotations")
    assert "10% are below" in (printed := prep("score", out, "--model", folder))
    assert "Scored 1 sample " in printed
    assert "Scored 7 samples" in prep("score", out, "--model", folder, "--replace")
    assert not (out / "scores").exists()
    assert "All samples have scores" in prep("score", out, "--model", folder, "--replace")
    save_model("clip", folder, seed=1)
    assert "with other weights: pass --replace" in prep("score", out, "--model", folder, status=2)


def test_a_cached_model_scores_while_the_hub_fails(one_clip, tmp_path, monkeypatch):
    out = shutil.copytree(one_clip / "1", tmp_path / "out")
    save_model("clip", (cached := tmp_path / "cache/models--some--clip") / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
    asked = []
    with http_server(lambda handler: asked.append(handler.answer(503)), ("GET", "HEAD")) as url:
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        assert "Scored 1 sample" in prep("score", out, "--model", "some/clip")
    assert 0 < len(asked) < 6  # transformers would ask for each file before it turned to the cache


def test_a_view_gets_values_for_its_own_samples_and_leaves_its_parent_alone(out, tiny, tmp_path):
    library.open(out).select(tmp_path / "cats", where="label = 'cat'", view=True)
    before, view, cats = snapshot(out), library.open(tmp_path / "cats"), [samples(out)[at] for at in (1, 4)]
    assert [verb(tiny("clip")).annotated for verb in (view.embed, view.score)] == [2, 2]
    cosines = their_results(tiny("clip"), map(frames, cats), [one["captions"][0] for one in cats])[1]
    assert view.table["score"].to_pylist() == pytest.approx(cosines.diagonal(), abs=1e-5)
    assert {match["key"] for match in view.search("a cat")} == {view[0]["key"], view[1]["key"]}
    assert snapshot(out) == before


def test_captions_that_were_taken_over_from_a_copy_are_scored(out, tiny, tmp_path):
    library.open(out).score(tiny("clip"))
    library.open(out).select(tmp_path / "once", dedup=True)
    library.open(tmp_path / "once").score(tiny("clip"))
    scored = [[one["text"] for one in row] for row in stored(tmp_path / "once", "score")["_captions"]]
    assert scored == [one["captions"] for one in samples(tmp_path / "once")]
    assert "the dog sleeps" in scored[0]


def test_samples_without_captions_have_no_score_until_they_are_captioned(seven_clips, tiny, tmp_path):
    source = write_manifest(
        tmp_path / "m.csv", [(seven_clips.parent / f"{n}.mp4",) for n in range(3)], ("video",)
    )
    build_dataset(
        source, out := tmp_path / "out", uncaptioned=True, frames=1, size=32, workers=1, shard_size=2
    )
    data = library.open(out)
    for verb in ("score", "eval"):
        assert "has no captions" in prep(verb, out, "--model", tiny("clip"), status=2)
    assert data.caption(tiny("smolvlm"), max_tokens=1).complete and data[0]["captions"] == []
    data.annotate(lambda batch: ["a dog" * (key >= "000000002") for key in batch["keys"]], name="said")
    assert "is NULL: 2" in prep("score", out, "--model", tiny("clip"), "--captions", "said")
    assert data.table["score"].is_null().to_pylist() == [True, True, False]
