import io
import json
import os
from contextlib import redirect_stderr
from unittest.mock import patch

import pytest

from prep import build_dataset
from prep.builder.assemble import Assembler
from tests.built import SMALL_FLAGS, write_manifest
from tests.commands import prep, prep_here
from tests.media import write_video
from tests.servers import wait_for


@pytest.fixture
def source(tmp_path):
    write_video(tmp_path / "a.mp4")
    return write_manifest(tmp_path / "m.csv", [("a.mp4", "Кошка спит на окне"), ("absent.mp4", "none")])


def test_the_summary_warns_of_a_tokenizer_that_does_not_fit_and_the_remedy_works(source, tmp_path):
    printed = prep("build", source, tmp_path / "out", *SMALL_FLAGS)
    assert all(part in printed for part in ("1 missing", "Warning", "prep tokenizer train"))
    assert json.loads(prep("inspect", tmp_path / "out", "--json"))["counts"]["samples"] == 1
    assert "1 missing" in prep("inspect", tmp_path / "out")
    prep("tokenizer", "train", source, tmp_path / "mine")
    assert "Warning" not in prep("build", source, tmp_path / "again", "--tokenizer", tmp_path / "mine")


def test_the_summary_names_the_tokenizer_of_openai_clip_and_not_the_model_that_lends_it(source, tmp_path):
    printed = prep_here("build", source, tmp_path / "out", "--config", "openai-clip", *SMALL_FLAGS)
    assert "OpenAI CLIP's tokenizer" in printed and "microsoft" not in printed


def test_a_dry_run_writes_nothing(source, tmp_path):
    printed = prep("build", source, tmp_path / "out", "--dry-run")
    assert all(
        part in printed for part in ("table", 'media = "video"', "Кошка", "1 exist", "1 missing", "about")
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--framez 3", "--frames"),
        ("--frames 0", "frames is 0"),
        ("--frames many", "--frames"),
        ("--sampling best", "uniform"),
        ("--sampling fps", "set fps"),
        ("--caption-column words", "'words'"),
        ("--config nothing", "xclip"),
        ("--config typo.toml", "did you mean 'frames'"),
        ("--decoder opencv", "pyav"),
        ("--device tpu", "tpu"),
        ("--tokenizer ./nowhere", "nowhere"),
        ("--part 5/3", "I/N"),
    ],
)
def test_wrong_usage_stops_with_one_line_before_any_work(source, tmp_path, monkeypatch, flags, named):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.toml").write_text("frame = 3")
    printed = prep_here("build", source, "out", *flags.split(), status=2)
    assert (printed.count("\n"), named in printed) == (1, True), printed
    assert not (tmp_path / "out").exists()


def test_neither_help_nor_a_build_imports_torch(source, tmp_path):
    for arguments in (["--help"], ["build", source, tmp_path / "out"]):
        printed = prep(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
        modules = {line.rpartition("|")[2].strip() for line in printed.splitlines()}
        assert ("typer" in modules, "torch" in modules) == (True, False)


def test_a_terminal_shows_the_rate_the_time_left_and_the_rejections(source, tmp_path, monkeypatch):
    screen, wait = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})(), Assembler.wait

    def linger(assembler):
        """A build as short as this one would end before its bar is drawn."""
        wait_for(lambda: "left" in screen.getvalue())
        wait(assembler)

    monkeypatch.setattr(Assembler, "wait", linger)
    with patch.dict(os.environ, TERM="xterm", COLUMNS="120"), redirect_stderr(screen):
        build_dataset(source, tmp_path / "out", progress=True)
    assert all(part in screen.getvalue() for part in ("━", "clips/s", "left", "rejected"))


def test_a_dry_run_shows_records_before_their_videos_have_arrived(tmp_path):
    (tmp_path / "m.json").write_text('{"v_abc": {"timestamps": [[1, 2.5]], "sentences": ["A dog runs."]}}')
    printed = prep("build", tmp_path / "m.json", tmp_path / "out", "--dry-run")
    assert "v_abc [1 s to 2.5 s]: A dog runs." in printed
    assert "--media-root" in printed
