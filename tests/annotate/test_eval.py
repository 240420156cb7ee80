import json
import tracemalloc

import numpy as np
import pyarrow.parquet as pq
import pytest

from prep import build_dataset
from prep.annotate.ranks import interval, rank_pairs
from prep.progress import Stage
from tests.annotate.tiny import their_results
from tests.built import frames, samples, snapshot, write_manifest
from tests.commands import prep_here as prep


def plain_ranks(cosines, owners):
    """Both directions, from the whole matrix `[clips, captions]`, with ties against the model."""
    owners, clips = np.array(owners), range(len(cosines))
    to_video = [(cosines[:, at] >= cosines[owner, at]).sum() for at, owner in enumerate(owners)]
    to_text = [1 + (cosines[n, owners != n] >= cosines[n, owners == n].max()).sum() for n in clips]
    return np.array(to_video), np.array(to_text)


def summary(ranks):
    recalls = {f"recall@{k}": np.mean(ranks <= k) for k in (1, 5, 10)}
    return recalls | {"median_rank": np.median(ranks), "mean_rank": np.mean(ranks)}


def points(printed):
    """The figures without their intervals."""
    return {
        task: {name: value for name, value in values.items() if not name.endswith(("_low", "_high"))}
        for task, values in json.JSONDecoder().raw_decode(printed)[0].items()
    }


def their_figures(model, found):
    owners, captions = zip(
        *((n, text) for n, one in enumerate(found) for text in one["captions"]), strict=True
    )
    distinct = sorted(set(captions))
    cosines = their_results(model, map(frames, found), distinct)[1][:, list(map(distinct.index, captions))]
    return dict(
        zip(("text_to_video", "video_to_text"), map(summary, plain_ranks(cosines, owners)), strict=True)
    )


@pytest.mark.parametrize("kind", ["clip", "siglip", "xclip"])
def test_retrieval_is_what_transformers_alone_gives(kind, out, tiny, no_decoding):
    before, expected = snapshot(out), their_figures(tiny(kind), samples(out))
    assert points(prep("eval", out, "--model", tiny(kind), "--json", "--batch-size", 2)) == expected
    assert snapshot(out) == before
    prep("embed", out, "--model", tiny("dinov2"))
    prep("embed", out, "--model", tiny(kind))
    if kind != "xclip":
        no_decoding()
    assert points(prep("eval", out, "--model", tiny(kind), "--json")) == expected


@pytest.mark.parametrize("kind", ["clip", "xclip"])
def test_classification_is_what_transformers_alone_gives(kind, out, tiny):
    classes, labels = ["boat", "cat", "dog"], np.array([2, 1, 0, 2, 1, 2])
    clips = [frames(sample) for n, sample in enumerate(samples(out)) if n != 5]
    _, cosines = their_results(tiny(kind), clips, [f"the {name} runs" for name in classes])
    right = cosines.argmax(1) == labels
    command = "eval", out, "--model", tiny(kind), "--classify", "label", "--template", "the {label} runs"
    assert points(prep(*command, "--json"))["classification"] == {
        "accuracy@1": right.mean(),
        "accuracy@5": 1,
        "mean_class_accuracy": np.mean([right[labels == n].mean() for n in range(3)]),
        "classes": 3,
        "samples": 6,
    }
    assert f"classification: accuracy@1 {right.mean():.1%}" in prep(*command)


def test_a_classification_that_means_nothing_is_refused(out):
    command = "eval", out, "--model", "none"
    assert "label" in prep(*command, "--classify", "lable", status=2).partition("The columns are")[2]
    assert "where the label goes" in prep(*command, "--classify", "label", "--template", "a dog", status=2)
    assert "two labels or more" in prep(*command, "--classify", "fps", status=2)
    assert "needs --classify" in prep(*command, "--template", "a {}", status=2)


def test_where_and_the_table_of_ranks(out, tiny, tmp_path, no_decoding):
    chosen, file = [samples(out)[at] for at in (0, 2, 3, 6)], tmp_path / "ranks.parquet"
    prep("embed", out, "--model", tiny("clip"))
    no_decoding()
    command = "eval", out, "--model", tiny("clip"), "--json", "--ranks", file
    prep(*command)
    assert points(prep(*command, "--where", "label IN ('dog', 'boat')")) == their_figures(
        tiny("clip"), chosen
    )
    owners, texts = zip(
        *((at, text) for at, one in enumerate(chosen) for text in one["captions"]), strict=True
    )
    cosines = their_results(tiny("clip"), map(frames, chosen), texts)[1].round(5)
    rows = pq.read_table(file).to_pydict()
    assert rows["rank"] == np.concatenate(plain_ranks(cosines, owners)).tolist()
    assert rows["key"] == [chosen[at]["key"] for at in (*owners, *range(4))]
    best = [texts[np.where(np.equal(owners, at), cosines[at], -2).argmax()] for at in range(4)]
    assert rows["text"] == [*texts, *best]
    file.write_text("mine")
    assert "is there already" in prep(*command, status=2)


def test_numbered_classes_are_asked_about_by_name_or_not_at_all(seven_clips, tiny, tmp_path):
    names = ["dog", "cat", "boat"]
    rows = [
        (seven_clips.parent / f"{at}.mp4", "a", at % 3, names[at % 3], at % 3, f"n0144076{at}")
        for at in range(6)
    ]
    source = write_manifest(
        tmp_path / "m.csv", rows, ("video", "caption", "kind", "kind_name", "bare", "synset")
    )
    build_dataset(source, out := tmp_path / "out", frames=1, size=32, storage="uint8", workers=1)
    command = "eval", out, "--model", tiny("clip"), "--ranks", tmp_path / "r.parquet", "--classify"
    printed = prep(*command, "kind")
    assert ("text to image" in printed, "video" in printed) == (True, False)
    assert pq.read_table(tmp_path / "r.parquet")["text"].to_pylist()[-6:] == names * 2
    for column in ("bare", "synset"):
        assert "tell a model nothing" in prep(*command, column, "--template", "a {}", status=2)


def test_an_interval_is_wilsons_and_counts_captions_that_agree_as_one():
    hits = np.arange(263) < 81  # The first example of Newcombe (1998), "Two-sided confidence intervals..."
    assert interval(hits, np.arange(263)) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert interval(hits.repeat(5), np.arange(263).repeat(5)) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert interval(np.zeros(20, bool), np.arange(20)) == pytest.approx((0, 0.1611), abs=1e-4)


def ranked(views, texts, pairs, block):
    return rank_pairs(lambda a, b: a @ b.T, views, texts, pairs, block, Stage("", "", None, 0))


@pytest.mark.parametrize("block", [(1, 1), (7, 3), (100, 100)])
def test_blocks_give_the_ranks_of_the_whole_matrix_and_ties_count_against(block):
    random = np.random.default_rng(0)
    views, texts = (random.integers(-2, 3, (count, 3)).astype(np.float32) for count in (40, 11))
    owners = np.sort([*range(40), *random.integers(40, size=30)])
    text_of = random.permutation(np.arange(70) % 11)
    ranks = ranked(views, texts, np.stack([owners, text_of], 1), block)
    assert np.array_equal(
        np.concatenate(ranks[:2]), np.concatenate(plain_ranks(views @ texts[text_of].T, owners))
    )

    labels = np.arange(40) % 11
    cosines, ranks = views @ texts.T, ranked(views, texts, np.stack([range(40), labels], 1), block)
    assert ranks.of_texts.tolist() == [
        (row >= row[at]).sum() for row, at in zip(cosines, labels, strict=True)
    ]


def test_memory_does_not_grow_with_the_square():
    vectors = np.random.default_rng(0).normal(size=(count := 6000, 4)).astype(np.float32)
    tracemalloc.start()
    ranked(vectors, vectors, np.stack([np.arange(count)] * 2, 1), (128, 512))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < count**2 / 8  # Not even a bit for each pair.
