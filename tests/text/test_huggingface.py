import json
import pickle
import shutil

import numpy as np
import pytest
import tokenizers

from prep.errors import UsageError
from prep.recipe import Recipe
from prep.text.huggingface import ClipVocabulary
from prep.text.pretrained import load_pretrained
from tests.text.samples import ODD, PLAIN, corpus_captions, scrambled, tokenizer, xclip_folder


@pytest.fixture(scope="module")
def native():
    return tokenizer(xclip_folder())


@pytest.fixture(scope="module")
def openai():
    return load_pretrained(Recipe.load("openai-clip"))[1]


@pytest.fixture(params=["generated", "real"])
def captions(request):
    if request.param == "real":
        return corpus_captions(request.getfixturevalue("corpus"))
    return PLAIN + ODD + scrambled(1500)


def assert_like_transformers(ours, folder, captions):
    from transformers import AutoTokenizer

    expected = AutoTokenizer.from_pretrained(folder)(
        captions, padding="max_length", truncation=True, max_length=77
    )
    encoded = ours.encode(captions)
    for caption, row, ids in zip(captions, encoded.ids.tolist(), expected["input_ids"], strict=True):
        assert row == ids, caption
    assert encoded.lengths.tolist() == [sum(mask) for mask in expected["attention_mask"]]


def test_ids_are_transformers(native, captions):
    assert type(native.vocabulary) is ClipVocabulary
    assert_like_transformers(native, xclip_folder(), captions)


def test_ids_under_the_openai_recipe_are_open_clips(openai, captions):
    from open_clip import tokenize

    for caption, row, ids in zip(captions, openai.encode(captions).ids, tokenize(captions), strict=True):
        assert row.tolist() == ids.tolist(), caption


def test_a_folder_that_pads_with_an_exclamation_mark(tmp_path):
    shutil.copytree(
        xclip_folder(), tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors", "special*")
    )
    config = tmp_path / "m/tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"pad_token": "!"}))
    assert_like_transformers(tokenizer(tmp_path / "m"), tmp_path / "m", PLAIN + ODD)


def test_id_zero_is_text_before_eos_and_padding_after(openai):
    encoded = openai.encode(['wow!") yes'])
    assert 0 in openai.encode(["a !§ b"]).ids[0, :4]
    assert openai.decode(openai.encode(["a !§ b"]).ids[0]) == "a !§ b"
    assert openai.decode(encoded.ids[0]) == 'wow !") yes'
    assert encoded.unknown.tolist() == [0]


@pytest.mark.parametrize("name", ["native", "openai"])
def test_dropout_keeps_the_text(request, name):
    clip = request.getfixturevalue(name)
    plain, dropped = clip.encode(PLAIN), clip.encode(PLAIN, dropout=0.3, seed=5)
    assert dropped.lengths.sum() > plain.lengths.sum()
    assert list(map(clip.decode, dropped.ids)) == list(map(clip.decode, plain.ids))
    assert np.array_equal(clip.encode(PLAIN, dropout=0.3, seed=5).ids, dropped.ids)
    assert np.array_equal(clip.encode(PLAIN, dropout=1e-12).ids, plain.ids)


@pytest.mark.parametrize("name", ["native", "openai"])
def test_it_pickles(request, name):
    clip = request.getfixturevalue(name)
    assert np.array_equal(pickle.loads(pickle.dumps(clip)).encode(ODD).ids, clip.encode(ODD).ids)


@pytest.fixture
def other_family(tmp_path):
    """Spaces are part of its tokens, and it has an eos but no bos."""
    backend = tokenizers.SentencePieceBPETokenizer()
    backend.train_from_iterator(
        PLAIN, vocab_size=150, special_tokens=["<unk>", "</s>", "<pad>"], show_progress=False
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    backend.save(str(tmp_path / "tokenizer.json"))
    config = {"pad_token": "<pad>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text('{"size": {"height": 32, "width": 32}}')
    return tmp_path


def test_another_kind_of_vocabulary_is_transformers_too(other_family):
    ours = tokenizer(other_family)
    assert_like_transformers(ours, other_family, PLAIN + ODD)
    assert ours.decode(ours.encode(PLAIN).ids[0]) == PLAIN[0]
    assert ours.encode(["a ☃"]).unknown.tolist() == [1]


def test_what_needs_clips_vocabulary_refuses_another(other_family):
    with pytest.raises(UsageError, match="open_clip"):
        tokenizer(other_family, text_style="open_clip")
    with pytest.raises(UsageError, match="open_clip"):
        tokenizer("english", text_style="open_clip")
    with pytest.raises(UsageError, match="dropout"):
        tokenizer(other_family).encode(["a"], dropout=0.1)


@pytest.mark.parametrize(
    "file", ["tokenizer.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json"]
)
@pytest.mark.parametrize("content", [b"", b'{"version": "1.0", "mod', b"[]", b"\xff\xfe\x00"])
def test_a_damaged_file_is_named(other_family, file, content):
    (other_family / file).write_bytes(content)
    with pytest.raises(UsageError, match=file):
        tokenizer(other_family)
