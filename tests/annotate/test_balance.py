"""`prep balance`, held to its definition as plain loops over regular expressions."""

import json
import re
from collections import Counter
from math import prod

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import prep
from prep.annotate.balance import Concepts
from tests.commands import prep_here
from tests.dataset.synthetic import table_row, write_dataset

CAPTIONS = [
    ["A dog, and a hot dog", "the DOG sleeps"],
    ["hot, dog"],
    ["dogs and a hotdog"],
    ["a cat's C++ book"],
    ["a cat and a dog"],
    ["!!"],
    ["vitamin c for a dog"],
]


def write(out, captions):
    def members(row):
        about = {"captions": captions[row], "rows": [row], "extra": [json.dumps({"title": f"t{row % 2}"})]}
        return {"json": json.dumps(about).encode()}

    def rows(row):
        return table_row(row, caption=captions[row][0], captions=len(captions[row]))

    write_dataset(out, map(members, range(len(captions))), prep.Recipe(frames=1, shard_size=3), rows=rows)
    return out


def by_definition(captions, concepts, cap):
    def stands_in(concept, text):
        return re.search(rf"(?<!\w){re.escape(concept)}(?!\w)", text, re.IGNORECASE)

    held = [{one for one in concepts if any(stands_in(one, text) for text in own)} for own in captions]
    counts = Counter(one for own in held for one in own)
    return [1 - prod(1 - min(1, cap / counts[one]) for one in own) for own in held]


def weights(out):
    return prep.open(out).table["balance"].to_pylist()


@pytest.mark.parametrize("name", ["list.txt", "list.json"])
def test_weights_follow_the_definition_and_a_new_run_replaces_them(tmp_path, monkeypatch, name):
    monkeypatch.setattr("prep.annotate.balance._TEXTS_AT_ONCE", 5)
    out, concepts = write(tmp_path / "out", CAPTIONS), ["dog", "hot dog", "cat", "c++", "and a", "zebra"]
    saved = [*concepts, "", " Dog "]
    text = json.dumps(saved) if name.endswith("json") else "\r\n".join(saved)
    (tmp_path / name).write_text(text, "utf-8-sig")
    for cap in (1, 2):
        printed = prep_here("balance", out, "--concepts", tmp_path / name, "--cap", cap)
        assert weights(out) == pytest.approx(by_definition(CAPTIONS, concepts, cap))
    assert "7 samples by 5 concepts" in printed and "weight is 0: 1." in printed


def test_by_default_the_words_are_the_concepts_and_6_percent_of_matches_are_below_the_cap(tmp_path):
    # Of 100 matches, the words with fewer than 4 have 5, and the next word passes 6.
    counts = {"once": 1, "twice": 2, "deux": 2, "four": 4, "some": 31, "many": 60}
    captions = [[" - ".join(word for word, count in counts.items() if row < count)] for row in range(61)]
    result = prep.open(write(tmp_path, captions)).balance()
    wanted = by_definition(captions, counts, 4)
    assert (result.cap, result.concepts, result.unmatched) == (4, 6, 1)
    assert (weights(tmp_path), result.epoch) == (pytest.approx(wanted), pytest.approx(sum(wanted)))


def test_another_column_of_captions_is_matched(tmp_path):
    prep.open(write(tmp_path, CAPTIONS)).balance(captions="title", cap=1)
    assert weights(tmp_path) == pytest.approx([1 / 4, 1 / 3] * 3 + [1 / 4])


phrases = st.lists(st.sampled_from("abcd"), max_size=4).map(" ".join)


@given(
    st.lists(phrases.filter(bool), min_size=1, unique=True),
    st.lists(st.lists(phrases).map(" ".join), min_size=1),
)
def test_concepts_may_overlap_but_never_span_two_captions(concepts, texts):
    texts = [" ".join(text.split()) for text in texts]
    wanted = {(t, c) for t, text in enumerate(texts) for c, one in enumerate(concepts) if one in text}
    assert set(zip(*Concepts(concepts).find(pa.array(texts)), strict=True)) == wanted


@pytest.mark.parametrize(
    ("concept", "text", "stands"),
    [
        ("café", "CAFE\u0301 au lait", True),
        ("straße", "Eine STRASSE", True),
        ("hot_dog", "my_hot dog.png", True),
        ("t-shirt", "(T-Shirt)", True),
        ("hot dog", "hot\xa0dog", True),
        ("кот", "Котёл", False),
        ("कम", "कमी", False),
        ("黑猫", "一只黑猫在睡觉", True),
    ],
)
def test_whole_words_in_any_script(concept, text, stands):
    assert len(Concepts([concept]).find(pa.array([text]))[0]) == stands


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"\n \n", "a.txt has no concepts"),
        ("a.txt", b"zebra", "no caption of .* holds a concept of"),
        ("a.txt", "café".encode("cp1252"), "a.txt: .*--encoding"),
        ("a.json", b'{"dog": 1}', "must hold a list of concepts"),
        ("a.json", b'["dog"', "cannot read .*a.json"),
    ],
)
def test_a_list_that_cannot_be_used_is_named_and_nothing_is_written(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(prep.UsageError, match=message):
        prep.open(write(tmp_path / "out", CAPTIONS)).balance(concepts=tmp_path / name)
    assert not (tmp_path / "out/annotations/balance").exists()
