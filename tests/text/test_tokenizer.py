import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import youtokentome

from prep.bundled import bundled
from prep.errors import UsageError
from prep.recipe import Recipe
from prep.text import tokenizer as module
from prep.text.fit import TokenFit
from tests.text.samples import PLAIN, corpus_captions, scrambled, tokenizer, train_model

ENGLISH = bundled("tokenizers") / "english/bpe.model"


def fit_of(encoded):
    return TokenFit(len(encoded.ids), encoded.lengths.sum(), encoded.unknown.sum(), encoded.cut.sum())


def test_rows_are_framed_cut_and_padded():
    one, two, three, four = youtokentome.BPE(str(ENGLISH)).encode("one two three four")
    encoded = tokenizer("english", context_length=5).encode(
        ["ONE", "one two three", "one two three four", ""]
    )
    assert encoded.ids.dtype == np.int32
    full = [2, one, two, three, 3]
    assert encoded.ids.tolist() == [[2, one, 3, 0, 0], full, full, [2, 3, 0, 0, 0]]
    assert four not in encoded.ids
    assert encoded.lengths.tolist() == [3, 5, 5, 2]
    assert encoded.cut.tolist() == [False, False, True, False]


@pytest.mark.parametrize("caption", ["", "ONE", "one two three", "one two three four", "кот a пёс и кит"])
def test_a_caption_alone_is_encoded_as_in_a_batch(caption):
    english = tokenizer("english", context_length=5)
    for alone, batched in zip(english.encode([caption]), english.encode([caption, "a"]), strict=True):
        assert (alone.dtype, alone.tolist()) == (batched.dtype, batched[:1].tolist())


def test_no_captions_give_no_rows():
    assert tokenizer("english").encode([]).ids.shape == (0, 77)


def test_a_run_of_unknown_characters_counts_once():
    assert tokenizer("english").encode(["a dog", "кот и пёс", "a☃☃b"]).unknown.tolist() == [0, 3, 1]


def test_half_an_emoji_does_not_stop_a_batch():
    english = tokenizer("english")
    assert english.decode(english.encode(["a dog \ud83d"]).ids[0]) == "a dog ?"


def test_an_id_outside_the_vocabulary_is_refused():
    with pytest.raises(UsageError, match="id -100 is outside"):
        tokenizer("english").decode([2, -100])


def test_the_cache_is_bounded_and_changes_nothing(monkeypatch):
    captions = [*scrambled(200), "x" * 1000]
    expected = tokenizer("english").encode(captions).ids
    monkeypatch.setattr(module, "CACHED_WORDS", 16)
    small = tokenizer("english")
    assert np.array_equal(small.encode(captions).ids, expected)
    assert len(small._cache) <= 16
    assert b"x" * 1000 not in small._cache


def test_a_pickled_tokenizer_is_the_same(tmp_path):
    original = tokenizer(train_model(tmp_path), context_length=20)
    (tmp_path / "bpe.model").unlink()
    copy = pickle.loads(pickle.dumps(original))
    assert np.array_equal(copy.encode(PLAIN).ids, original.encode(PLAIN).ids)
    assert copy.fingerprint == original.fingerprint != tokenizer("english").fingerprint


def test_dropout_depends_on_seed_and_caption_alone():
    english, state = tokenizer("english"), random.getstate()
    first = english.encode(PLAIN, dropout=0.3, seed=1).ids
    assert np.array_equal(english.encode(PLAIN[::-1], dropout=0.3, seed=1).ids[::-1], first)
    assert not np.array_equal(english.encode(PLAIN, dropout=0.3, seed=2).ids, first)
    assert english.decode(first[0]) == PLAIN[0].lower()
    assert random.getstate() == state


@pytest.mark.parametrize("dropout", [0.1, 0.5, 1.0])
def test_dropout_splits_as_often_as_youtokentomes(dropout):
    captions = [f"{PLAIN[number % 3].lower()} {number}" for number in range(900)]
    expected = youtokentome.BPE(str(ENGLISH), n_threads=1).encode(captions, dropout_prob=dropout)
    lengths = tokenizer("english").encode(captions, dropout=dropout).lengths - 2
    assert lengths.mean() == pytest.approx(np.mean([len(ids) for ids in expected]), rel=0.03)


def test_the_default_needs_neither_torch_nor_youtokentome():
    code = (
        "import sys, prep.text.pretrained as p; p.load_pretrained(p.Recipe())[1].encode(['a dog']);"
        "print(sorted({'torch', 'youtokentome', 'tokenizers', 'fsspec'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_the_default_keeps_digits_punctuation_and_accents():
    text = "".join(map(chr, range(33, 65))) + " [\\]^_`{|}~ “café” – señor’s 25°… €5"
    english = tokenizer("english")
    assert english.decode(english.encode([text]).ids[0]) == text


def test_the_default_fits_real_english_captions(corpus):
    captions = [caption for caption in corpus_captions(corpus) if caption.isascii()]
    fit = fit_of(tokenizer("english").encode(captions))
    assert fit.warnings(Recipe()) == []
    assert fit.tokens - 2 * fit.captions < 1.15 * sum(len(caption.split()) for caption in captions)


def test_warnings_give_the_share_and_the_remedy():
    [unknown] = fit_of(tokenizer("english").encode(["кот спит"])).warnings(Recipe())
    assert "33.3% of tokens are unknown" in unknown
    assert "prep tokenizer train" in unknown
    [cut] = fit_of(tokenizer("english").encode(["dog " * 80, "dog"])).warnings(Recipe())
    assert "50.0% of captions were cut to 77" in cut
    assert "context_length" in cut
    assert TokenFit(0, 0, 0, 0).warnings(Recipe()) == []
