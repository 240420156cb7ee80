import random

import pytest
import youtokentome

from prep.bundled import bundled
from prep.errors import UsageError
from tests.text.samples import ODD, PLAIN, corpus_captions, scrambled, tokenizer, train_model


def assert_same_ids(model, captions):
    reference = youtokentome.BPE(str(model))
    encoded = tokenizer(model, context_length=1200).encode(captions)
    expected = reference.encode([caption.lower() for caption in captions], bos=True, eos=True)
    for caption, row, length, ids in zip(captions, encoded.ids, encoded.lengths, expected, strict=True):
        assert row[:length].tolist() == ids, caption


@pytest.mark.parametrize(
    "special_ids",
    [
        {},
        {"pad_id": 7, "unk_id": 100, "bos_id": 1, "eos_id": 159},
        {"pad_id": -1},
        {"pad_id": 1, "unk_id": 0},
    ],
)
def test_ids_are_youtokentomes(tmp_path, special_ids):
    assert_same_ids(train_model(tmp_path, **special_ids), PLAIN + ODD + scrambled(1000))


def test_ids_of_the_english_default_are_youtokentomes():
    assert_same_ids(bundled("tokenizers") / "english/bpe.model", PLAIN + ODD + scrambled(1000))


@pytest.mark.parametrize("name", ["asr_100", "bnosac_5k", "punctuation_30k"])
def test_ids_of_real_models_on_real_captions(corpus, name):
    assert_same_ids(corpus / f"tokenizers/{name}.model", corpus_captions(corpus) + ODD + scrambled(300))


def test_a_model_without_bos_eos_or_pad_gets_none(tmp_path):
    model = train_model(tmp_path, pad_id=-1, unk_id=0, bos_id=-1, eos_id=-1)
    encoded = tokenizer(model).encode(["a man"])
    assert encoded.ids[0, : encoded.lengths[0]].tolist() == youtokentome.BPE(str(model)).encode("a man")
    assert encoded.unknown.tolist() == [0]


def test_decoding_is_youtokentomes(tmp_path):
    model = train_model(tmp_path)
    ours, reference = tokenizer(model), youtokentome.BPE(str(model))
    rows = ours.encode(PLAIN + ODD).ids
    assert [ours.decode(row) for row in rows] == reference.decode(rows.tolist(), ignore_ids=[0, 1, 2, 3])


def test_a_model_saved_with_windows_line_ends_loads(tmp_path):
    model = train_model(tmp_path)
    model.write_bytes(model.read_bytes().replace(b"\n", b"\r\n"))
    assert_same_ids(model, PLAIN)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "counts"),
        ("version https://git-lfs.github.com/spec/v1", "only whole numbers"),
        ("2 1\n9601 4\n97 5\n", "holds 6 numbers where its first line promises 13"),
        ("999999999999 5\n", "promises"),
        ("1 0\n97 4\n1 0 2 3", "starts a word"),
        ("2 0\n9601 4\n55296 5\n1 0 2 3", "code point"),
        ("2 0\n9601 4\n97 4\n1 0 2 3", "one id"),
        ("2 0\n9601 4\n97 99999999999\n1 0 2 3", "outside"),
        ("2 1\n9601 4\n97 5\n4 6 6\n1 0 2 3", "no earlier line"),
        ("2 1\n9601 4\n97 5\n4 1 6\n1 0 2 3", "no earlier line"),
    ],
)
def test_a_damaged_model_is_named_with_its_fault(tmp_path, content, cause):
    (tmp_path / "bpe.model").write_text(content)
    with pytest.raises(UsageError, match=rf"bpe\.model is damaged.*{cause}"):
        tokenizer(tmp_path / "bpe.model")


def mutate(data, rng):
    at, numbers, lines = rng.randrange(len(data)), data.split(), data.splitlines()
    match rng.randrange(5):
        case 0:
            return data[:at]
        case 1:
            return data[:at] + rng.randbytes(1) + data[at + 1 :]
        case 2:
            return data[:at] + data[at + rng.randint(1, 20) :]
        case 3:
            numbers[at % len(numbers)] = b"%d" % rng.choice([-2, -1, 0, at % 200, 2**24, 2**31, 2**63, 2**70])
            return b" ".join(numbers)
    lines.insert(rng.randrange(len(lines)), lines.pop(at % len(lines)))
    return b"\n".join(lines)


def test_a_mutated_model_is_refused_or_gives_youtokentomes_ids(tmp_path):
    model = train_model(tmp_path)
    original, refused = model.read_bytes(), 0
    for seed in range(600):
        model.write_bytes(mutate(original, random.Random(seed)))
        try:
            ours = tokenizer(model)
        except UsageError as error:
            assert str(model) in str(error)
            refused += 1
            continue
        encoded = ours.encode(PLAIN)
        start, stop = len(ours.vocabulary.prefix), encoded.lengths - len(ours.vocabulary.suffix)
        expected = youtokentome.BPE(str(model), n_threads=1).encode([text.lower() for text in PLAIN])
        assert [row[start:end].tolist() for row, end in zip(encoded.ids, stop, strict=True)] == expected, seed
        assert ours.decode(encoded.ids[0])
    assert 300 < refused < 600
