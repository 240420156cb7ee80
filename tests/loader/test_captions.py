"""Captions from several columns, their stored vectors, and samples that have none."""

import io
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

import prep
from prep.dataset.annotations import Annotation
from prep.dataset.caption_lists import CAPTION, CAPTIONS, TEXT_EMBEDDINGS
from prep.dataset.reader import Selection
from tests.media import paint

OWN = [["a dog", "a puppy"], ["a cat"], ["a cow"], [], []]
MADE = ["some fur", None, " ", "a tree", None]
TEXTS = ["a dog", "a puppy", "a cat", "a cow", "some fur", "a tree"]


def png(number):
    Image.fromarray(paint(number, 48, 48)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def build(out, captions, **settings):
    rows = [
        {"image": png(number), "caption": text, "title": f"title {number} {place}"}
        for number, own in enumerate(captions)
        for place, text in enumerate(own or [""])
    ]
    small = {"size": 16, "context_length": 8, "shard_size": 2, "workers": 1}
    prep.build_dataset(rows, out, **small, **settings, **{} if all(captions) else {"uncaptioned": True})
    return out


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """The vector of each of `TEXTS` is 1 at its place there."""
    reader = Selection(build(tmp_path_factory.mktemp("out"), OWN))
    for first, shard in zip(reader.starts, reader.shards, strict=False):
        keys, rows = reader.columns(shard, ["key"])[0], range(first, first + shard.samples)
        made = pa.table({"key": keys, "made": pa.array([MADE[row] for row in rows], pa.string())})
        Annotation(reader, "made").write(shard, {"kind": "table"}, made)
        texts = [[text for text in [MADE[row], *OWN[row]] if text in TEXTS] for row in rows]
        scored = {
            "key": keys,
            CAPTIONS: pa.array([[{"text": text} for text in own] for own in texts], pa.list_(CAPTION)),
            TEXT_EMBEDDINGS: pa.array(
                [[np.eye(6)[TEXTS.index(text)] for text in own] for own in texts],
                pa.list_(pa.list_(pa.float32(), 6)),
            ),
        }
        origin = {"kind": "text", "model": "teacher", "captions": ["made", "caption"]}
        Annotation(reader, "teacher").write(shard, origin, pa.table(scored))
    return reader.store.root


def texts(loader, epochs=1):
    decode = loader.processor.decode_text
    return [text for _ in range(epochs) for batch in loader for text in decode(batch["input_ids"])]


def test_a_column_is_drawn_by_weight_among_those_that_a_sample_has(out):
    loader = prep.Loader(out, 4, captions={"caption": 3, "made": 1, "title": 0})
    drawn = Counter(texts(loader, 200))
    assert (drawn["a cat"], drawn["a cow"], drawn["a tree"], loader.left_out) == (200, 200, 200, 1)
    assert drawn.keys() == set(TEXTS)
    assert all(
        abs(drawn[text] - count) < 22 for text, count in {"a dog": 75, "a puppy": 75, "some fur": 50}.items()
    )


def test_a_column_of_the_manifest_gives_a_caption_for_each_row(out):
    assert set(texts(prep.Loader(out, 2, captions="title", where="row < 3"), 12)) == {
        "title 0 0",
        "title 0 1",
        "title 1 0",
    }


def test_evaluation_takes_every_sample_with_the_first_caption_that_it_has(out):
    loader = prep.Loader(out, 5, evaluate=True, captions={"made": 1, "caption": 9}, all_captions=True)
    assert texts(loader) == ["some fur", "a cat", "a cow", "a tree", ""]
    (batch,) = loader
    assert batch["all_captions"][0] == loader.processor.decode_text(batch["all_input_ids"][0])
    assert batch["all_captions"] == [["some fur", *OWN[0]], OWN[1], OWN[2], ["a tree"], []]


def test_training_never_pairs_a_picture_with_no_text(out):
    assert set(texts(prep.Loader(out, 1), 12)) == set(TEXTS[:4])
    assert [len(read(out)) for read in (prep.Dataset, prep.stream)] == [3, 3]
    (batch,) = prep.Loader(out, 5, captions=False)
    assert "input_ids" not in batch
    with pytest.raises(prep.UsageError, match=r"no sample of .* has a caption in caption"):
        prep.Loader(out, 1, where="captions = 0", captions="caption")


def test_a_dataset_with_no_captions_gives_pictures_alone(tmp_path):
    (batch,) = prep.Loader(build(tmp_path, [[], []]), 2)
    assert batch.keys() == {"pixel_values", "keys", "timestamps"}


@pytest.mark.parametrize("captions", [None, {"caption": 1, "made": 1}])
def test_text_embedding_is_that_of_the_caption_that_was_drawn(out, captions):
    loader = prep.Loader(out, 2, captions=captions, columns=["text_embedding"], where="row != 2")
    for batch in (batch for _ in range(10) for batch in loader):
        places = list(map(TEXTS.index, loader.processor.decode_text(batch["input_ids"])))
        assert torch.equal(batch["text_embedding"], torch.eye(6)[places])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"captions": {"mode": 1}}, "no column 'mode' .*made"),
        ({"captions": {"width": 1}}, "captions width holds BIGINT, not text"),
        (
            {"captions": {"title": 1}, "columns": ["text_embedding"]},
            "no text_embedding for the captions in title",
        ),
        (
            {"columns": ["text_embedding:student"]},
            "no complete text embeddings from student, only from teacher",
        ),
    ],
)
def test_mistakes_are_named_before_any_batch(out, options, message):
    with pytest.raises(prep.UsageError, match=message):
        prep.Loader(out, 1, **options)


def test_datasets_that_differ_in_mean_and_std_mix_when_told_which_to_use(tmp_path):
    half = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
    mixture = {
        build(tmp_path / "clip", [["a"]], storage="float16"): 1,
        build(tmp_path / "half", [["a"]], storage="float16", **half): 1,
    }
    (batch,) = loader = prep.Loader(mixture, 2, **half)
    picture = Image.open(io.BytesIO(png(0))).resize((16, 16), Image.BICUBIC)
    wanted = (torch.tensor(np.array(picture)).permute(2, 0, 1) / 255 - 0.5) / 0.5
    assert torch.equal(batch["pixel_values"], wanted.expand(2, 1, -1, -1, -1))
    assert torch.equal(loader.processor(images=png(0))["pixel_values"][0], wanted)


@pytest.mark.parametrize("captions", [None, {"caption": 2, "made": 1}, {"made": 1}])
def test_distinct_captions_are_those_that_are_drawn(captions, tmp_path):
    own = [[f"first {number}", f"second {number % 2}"][: number % 5] for number in range(20)]
    data = prep.open(build(tmp_path / "out", own))
    made = [[f"second {number % 3}", f"made {number}"] for number in range(20)]
    data.annotate(pa.table({"key": data.table["key"], "made": made}))
    options = {"captions": captions, "distinct": "caption", "weights": "1 + (captions = 1)::INT"}
    ranks, seen = [prep.Loader(data, 2, rank=rank, world_size=2, **options) for rank in range(2)], set()
    for _ in range(10):
        for step in zip(*ranks, strict=True):
            drawn = [text for batch in step for text in ranks[0].processor.decode_text(batch["input_ids"])]
            assert len(set(drawn)) == 4
            seen.update(drawn)
    assert "second 0" in seen and len(seen) > 15


def test_captions_that_the_tokenizer_cannot_read_are_refused(tmp_path):
    russian = [f"собака {n} бежит по снегу" for n in range(100)]
    out = build(tmp_path / "out", [russian, ["a dog"]])
    with pytest.raises(prep.UsageError, match="unknown to its tokenizer"):
        prep.Loader(out, 1)
    assert len(prep.Dataset(out, where="row = 100")) == 1
    assert prep.Dataset(out, captions=False, all_captions=True)[0]["all_captions"] == russian
