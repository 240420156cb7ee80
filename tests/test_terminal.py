import json
import unicodedata
from types import SimpleNamespace

from prep.cli.output import say, say_json
from prep.progress import Progress
from tests.commands import prep_here

HOSTILE = "a\x1b[2J\x9b31m\r\nforged\u202e\u2066\u2028\x7fz"


def is_one_plain_line(text):
    return not any(unicodedata.category(one) in ("Cc", "Cf", "Zl") for one in text.removesuffix("\n"))


def test_notes_and_lines_show_escapes_and_keep_other_scripts(capsys):
    say(f"{HOSTILE} שלום 犬")
    Progress(True).note(HOSTILE)
    out, err = capsys.readouterr()
    assert err == r"a\x1b[2J\x9b31m\x0d\x0aforged\u202e\u2066\u2028\x7fz" + "\n"
    assert out == f"{err[:-1]} שלום 犬\n"


def test_json_stays_the_same_value(capsys):
    say_json(json.dumps({"name": HOSTILE}, ensure_ascii=False, indent=2))
    out = capsys.readouterr().out
    assert json.loads(out) == {"name": HOSTILE}
    assert all(map(is_one_plain_line, out.split("\n")))


def test_errors_of_the_parser_and_of_a_verb():
    for arguments in ([HOSTILE], ["build", f"--{HOSTILE}"], ["build", "a", "b", "--size", HOSTILE]):
        assert is_one_plain_line(prep_here(*arguments, status=2))
    assert is_one_plain_line(prep_here("inspect", HOSTILE, status=2))


def test_a_status_moves_within_a_batch_and_estimates_nothing_before_one_is_done(monkeypatch):
    with (progress := Progress(False)).stage("Captioning", "samples", 8) as stage:
        monkeypatch.setattr("prep.progress.time", SimpleNamespace(monotonic=lambda: stage.started + 100))
        progress.step("layer 3/12")
        assert stage.status() == "0/8 samples, 0:01:40 so far, layer 3/12"
        with progress.within("8/32 frames"):
            progress.step("layer 1/12")
            assert stage.status().endswith("so far, 8/32 frames, layer 1/12")
        progress.step("token 2/64", lasting=True)
        progress.step("layer 1/30")
        assert stage.status().endswith("token 2/64")
        stage.advance(4)
        for now, expected in (
            (100, "25.0 s each, 0:01:40"),
            (190, "25.0 s each, 0:01:40"),
            (300, "50.0 s each, 0:03:20"),
        ):
            monkeypatch.setattr("prep.progress.time.monotonic", lambda now=now: stage.started + now)
            assert stage.status() == f"4/8 samples, {expected} left"
