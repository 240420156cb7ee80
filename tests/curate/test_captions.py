"""Single captions are dropped, chosen among columns and taken over, and their scores follow them."""

import shutil

import numpy as np
import pyarrow as pa
import pytest

from prep import build_dataset
from prep.curate.select import select_dataset
from prep.dataset.annotations import Annotation
from prep.dataset.caption_lists import CAPTION, CAPTIONS, TEXT_EMBEDDINGS
from prep.dataset.reader import Selection
from tests.built import write_manifest
from tests.commands import prep_here as prep
from tests.curate.planted import TINY, annotate, score
from tests.curate.test_columns import columns

OWN = [["a red fox", "IMG 1", "fox"], ["logo"], ["a boat", "a small boat"], ["untitled"]]
WRITTEN = ["a fox in snow", "a blue logo", "a car", "a thing"]
SCORES = {"a red fox": 5, "IMG 1": 0, "fox": 3, "logo": 1, "a boat": 4, "a small boat": 6, "untitled": 0}
SCORES |= {"a fox in snow": 4, "a blue logo": 7, "a car": 1, "a thing": 1}
BOTH = pytest.mark.parametrize("view", [False, True])


def rate(out, texts):
    """Each caption's vector is its score, twice."""
    names = sorted({name for some in texts for name, _ in some})
    reader, texts = Selection(out), iter(texts)
    origin = {"kind": "score", "model": "a/clip", "captions": names}
    for shard in reader.shards:
        found = [next(texts) for _ in range(shard.samples)]
        values = [[SCORES[text] for _, text in some] for some in found]
        table = {
            "key": [row.key for row in reader.table(shard)],
            "score": list(map(np.mean, values)),
            CAPTIONS: pa.array(
                [[(*one, SCORES[one[1]]) for one in some] for some in found], pa.list_(CAPTION)
            ),
            TEXT_EMBEDDINGS: pa.array(
                [[[one, one] for one in some] for some in values], pa.list_(pa.list_(pa.float32(), 2))
            ),
        }
        Annotation(reader, "score").write(shard, origin, pa.table(table))


@pytest.fixture(scope="module")
def rated(pictures, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rated")
    rows = [(pictures / f"{n}.png", text, f"by {text}") for n, texts in enumerate(OWN) for text in texts]
    build_dataset(write_manifest(folder / "m.csv", rows, ("image", "caption", "who")), folder / "out", **TINY)
    annotate(folder / "out", "written", {"kind": "caption", "model": "a/vlm"}, WRITTEN)
    both = zip(OWN, WRITTEN, strict=True)
    rate(folder / "out", [[*(("caption", one) for one in own), ("written", text)] for own, text in both])
    return folder / "out"


def check(out, expected, *, scored=True):
    reader = Selection(out)
    found = [reader.sample(number) for number in range(len(reader))]
    assert [one.description()["captions"] for one in found] == expected
    encoded = [reader.tokenizer.encode(texts) for texts in expected]
    assert [one.tokens(77).tolist() for one in found] == [one.ids.tolist() for one in encoded]
    assert [bytes(one.members["txt"]).decode() for one in found] == [texts[0] for texts in expected]
    assert columns(out, "caption", "captions", "tokens") == {
        "caption": [texts[0] for texts in expected],
        "captions": list(map(len, expected)),
        "tokens": [one.lengths[0] for one in encoded],
    }
    assert reader.info.counts.captions == sum(map(len, expected)) and "intact" in prep("verify", out)
    if scored:
        means = [np.mean([SCORES[text] for text in texts]) for texts in expected]
        assert columns(out, "score")["score"] == pytest.approx(means)
        stored = [
            row for one in reader.shards for row in Annotation(reader, "score").read(one)[1].to_pylist()
        ]
        for row, texts in zip(stored, expected, strict=True):
            assert [one["text"] for one in row[CAPTIONS]] == texts
            assert row[TEXT_EMBEDDINGS] == [[SCORES[text]] * 2 for text in texts]
    return [one.description() for one in found]


@BOTH
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"best_captions": 1}, [["a red fox"], ["a blue logo"], ["a small boat"], ["a thing"]]),
        (
            {"captions_where": "score > 2", "best_captions": 2},
            [["a red fox", "a fox in snow"], ["a blue logo"], ["a boat", "a small boat"]],
        ),
        ({"captions_where": "caption LIKE 'a %' AND row < 6"}, [["a red fox"], ["a boat", "a small boat"]]),
        ({"captions_where": "score > 2 AND caption_column = 'caption'"}, [["a red fox", "fox"], OWN[2]]),
        ({"best_captions": 1, "top": 0.5, "by": "score"}, [["a blue logo"], ["a small boat"]]),
        ({"best_captions": 1, "by": "-length(caption)", "where": "row < 4"}, [["fox"], ["logo"]]),
    ],
)
def test_the_right_captions_remain(rated, tmp_path, view, flags, expected):
    select_dataset(rated, tmp_path / "new", view=view, **flags)
    check(tmp_path / "new", expected)


@BOTH
def test_a_caption_keeps_its_row_and_a_dropped_one_stays_dropped(rated, tmp_path, view):
    select_dataset(rated, first := tmp_path / "first", view=True, captions_where="score IN (3, 4, 6)")
    select_dataset(first, last := tmp_path / "last", view=view, best_captions=1)
    assert [one["rows"] for one in check(last, [["a fox in snow"], ["a small boat"]])] == [[0], [5]]
    assert columns(last, "who")["who"] == ["by a red fox", "by a small boat"]


def test_a_mean_alone_cannot_choose_among_captions(data, tmp_path):
    assert "prep score" in prep("select", data, "--dry-run", "--best-captions", 1, status=2)
    score(data, [0.5, 0.25] * 4)
    assert "--replace" in prep("select", data, "--dry-run", "--captions-where", "score > 0", status=2)
    select_dataset(data, new := tmp_path / "new", where="row < 2", captions_where="caption <> 'zero'")
    assert columns(new, "caption", "score") == {"caption": ["zero again", "one"], "score": [None, 0.25]}


@BOTH
def test_the_keeper_takes_over_the_captions_of_the_same_media_alone(pictures, tmp_path, view):
    for name in "ab":
        shutil.copy(pictures / "0.png", tmp_path / f"{name}.png")
    rows = [("a.png", "IMG 1"), (pictures / "1.png", "logo"), (pictures / "0-small.png", "untitled")]
    rows += [("b.png", "a red fox"), ("b.png", "IMG 1"), (pictures / "0.png", "fox")]
    build_dataset(write_manifest(tmp_path / "m.csv", rows), out := tmp_path / "out", **TINY)
    texts = [["IMG 1"], ["logo"], ["untitled"], ["a red fox", "IMG 1"], ["fox"]]
    rate(out, [[("caption", text) for text in some] for some in texts])
    select_dataset(out, tmp_path / "new", dedup=True, view=view)
    found = check(tmp_path / "new", [["IMG 1", "a red fox", "fox"], ["logo"]])
    assert [one["rows"] for one in found] == [[0, 3, 5], [1]]


@pytest.mark.parametrize("view", [False, True])
def test_uncaptioned_samples_are_selected_and_given_captions(pictures, tmp_path, view):
    rows = [(pictures / f"{n}.png", title) for n, title in enumerate(["a boat", "", "logo"])]
    manifest = write_manifest(tmp_path / "m.csv", rows, ("image", "heading"))
    build_dataset(manifest, tmp_path / "out", uncaptioned=True, **TINY)
    assert (
        select_dataset(
            tmp_path / "out", tmp_path / "a", view=view, where="row < 2"
        ).dataset.counts.uncaptioned
        == 2
    )
    prep("rewrite", tmp_path / "a", tmp_path / "b", "--captions", "heading", "--context-length", 9)
    reader = Selection(tmp_path / "b")
    assert [reader.sample(n).tokens(9).shape for n in (0, 1)] == [(1, 9), (0, 9)]
    assert (reader.info.counts.captions, reader.info.counts.uncaptioned, reader.info.counts.unselected) == (
        1,
        1,
        1,
    )
    assert select_dataset(tmp_path / "b", dry_run=True, captions_where="true").kept == 1


@BOTH
def test_a_later_score_of_the_parent_does_not_stand_for_captions_that_were_taken_over(
    pictures, tmp_path, view
):
    rows = [(shutil.copy(pictures / "0.png", tmp_path), "IMG 1"), (pictures / "0.png", "a red fox")]
    build_dataset(write_manifest(tmp_path / "m.csv", rows), out := tmp_path / "out", **TINY)
    select_dataset(out, unique := tmp_path / "unique", dedup=True, view=True)
    rate(out, [[("caption", text)] for _, text in rows])
    assert "prep score" in prep("select", unique, "--dry-run", "--best-captions", 1, status=2)
    rate(unique, [[("caption", text) for _, text in rows]])
    select_dataset(unique, tmp_path / "best", best_captions=1, view=view)
    check(tmp_path / "best", [["a red fox"]])


def test_later_steps_see_the_row_of_the_caption_that_remains(rated, tmp_path):
    flags = {"captions_where": "caption IN ('fox', 'logo', 'a small boat')", "top": 0.3, "by": "length(who)"}
    select_dataset(rated, tmp_path / "new", **flags)
    assert columns(tmp_path / "new", "who")["who"] == ["by a small boat"]
    assert columns(rated, "who")["who"] == [f"by {texts[0]}" for texts in OWN]


def test_a_caption_that_was_taken_over_has_the_columns_of_its_own_row(pictures, tmp_path):
    rows = [(shutil.copy(pictures / "0.png", tmp_path), "Fuchs", "de"), (pictures / "0.png", "fox", "en")]
    manifest = write_manifest(tmp_path / "m.csv", rows, ("image", "caption", "language"))
    build_dataset(manifest, tmp_path / "out", **TINY)
    select_dataset(tmp_path / "out", tmp_path / "unique", dedup=True, view=True)
    select_dataset(tmp_path / "unique", tmp_path / "new", captions_where="language = 'en'")
    check(tmp_path / "new", [["fox"]], scored=False)
