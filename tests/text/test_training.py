import pytest
import youtokentome

from prep.cli.tokenizer import train
from prep.errors import PrepError, UsageError
from prep.text import training
from prep.text.training import train_tokenizer
from tests.text.samples import PLAIN, original_ruclip_processor, tokenizer


def test_a_trained_folder_loads_here_and_in_ruclip(tmp_path):
    assert train_tokenizer(PLAIN, tmp_path / "new", vocab_size=120) == 120
    ours = tokenizer(tmp_path / "new")
    assert [ours.decode(row) for row in ours.encode(PLAIN).ids] == [caption.lower() for caption in PLAIN]
    theirs = original_ruclip_processor().from_pretrained(tmp_path / "new")
    assert theirs(text=PLAIN)["input_ids"].tolist() == ours.encode(PLAIN).ids.tolist()


def test_a_text_file_and_a_manifest_train_on_the_same_text(tmp_path, capsys, monkeypatch):
    texts, run = [], training._run_trainer
    monkeypatch.setattr(training, "_run_trainer", lambda *a: texts.append(a[0].read_text()) or run(*a))
    (tmp_path / "a.txt").write_text("\r\n\r\n".join(PLAIN), encoding="utf-8-sig")
    rows = [f'clip{number}.mp4,"{caption}"' for number, caption in enumerate([*PLAIN, ""])]
    (tmp_path / "b.csv").write_text("\n".join(["video,caption", *rows]), encoding="cp1251")
    train(str(tmp_path / "a.txt"), tmp_path / "a")
    train(str(tmp_path / "b.csv"), tmp_path / "b", encoding="cp1251")
    assert texts == ["".join(f"{caption.lower()}\n" for caption in PLAIN)] * 2
    sizes = [youtokentome.BPE(str(tmp_path / name / "bpe.model")).vocab_size() for name in "ab"]
    out, err = capsys.readouterr()
    assert out.splitlines()[::2] == [
        f"Trained {size} tokens (too little text for 32,000) on 6 captions." for size in sizes
    ]
    assert "Rows left out: 1" in err


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, {}, "does not exist"),
        (b" \n\n", {}, "no captions"),
        ("ok\nкот".encode("cp1251"), {}, "line 2 is not utf-8 text"),
        ("a dog".encode("utf-16-le"), {}, "line 1 is not utf-8 text"),
        (b"abcdefgh", {"vocab_size": 6}, "characters alone need 13"),
        (b"abcdefgh", {"coverage": 0}, "coverage is 0"),
    ],
)
def test_a_refusal_leaves_no_folder(tmp_path, content, options, message):
    if content is not None:
        (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        train(str(tmp_path / "a.txt"), tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "bpe.model").write_text("precious")
    with pytest.raises(UsageError, match="already holds something"):
        train_tokenizer(PLAIN, tmp_path, vocab_size=100)
    assert (tmp_path / "bpe.model").read_text() == "precious"


def test_a_trainer_that_dies_is_an_error(tmp_path, monkeypatch):
    child = "import os, sys; print('learning', file=sys.stderr, flush=True); os.kill(os.getpid(), 9)"
    monkeypatch.setattr(training, "_CHILD", child)
    with pytest.raises(PrepError, match=r"killed by signal 9.*learning"):
        train_tokenizer(PLAIN, tmp_path / "new", vocab_size=100)


def test_without_youtokentome_it_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match="--no-build-isolation youtokentome"):
        train_tokenizer(PLAIN, tmp_path / "new", vocab_size=100)
