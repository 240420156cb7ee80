import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).parent.parent / "scripts"


def run(script, *arguments):
    command = [sys.executable, SCRIPTS / script, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_build_example_reads_back_what_it_built(tmp_path):
    run("shapes.py", tmp_path, "3")
    caption = (tmp_path / "clips.csv").read_text().splitlines()[1].partition(",")[2]
    printed = run("example_build.py", tmp_path / "clips.csv", tmp_path / "out")
    assert f"[2, 8, 3, 224, 224] ['{caption.lower()}'" in printed


def test_a_model_trained_through_the_loader_finds_held_out_clips():
    assert float(run("example_train.py").split()[-1]) > 0.5
