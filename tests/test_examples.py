import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).parent.parent / "scripts"


def run(script, *arguments):
    command = [sys.executable, SCRIPTS / script, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_build_example_reads_back_what_it_built(tmp_path):
    run("shapes.py", tmp_path, "3")
    captions = [row.partition(",")[2] for row in (tmp_path / "clips.csv").read_text().lower().splitlines()]
    printed = run("example_build.py", tmp_path / "clips.csv", tmp_path / "out")
    assert "[2, 8, 3, 224, 224]" in printed
    assert sum(f"'{caption}'" in printed for caption in captions) == 2


def test_a_model_trained_through_the_loader_finds_held_out_clips():
    assert float(run("example_train.py").split()[-1]) > 0.5


def test_a_killed_trainer_resumes_to_the_same_losses_and_its_processor_serves(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    killed, resumed, unbroken, _, served = run("example_mixture.py").splitlines()[-5:]
    assert killed == "Killed by SIGKILL at step 8, leaving checkpoint-6"
    assert resumed.split()[2:] == unbroken.split()[2:]
    assert len(set(resumed.split()[2:])) == 14
    assert float(served.split()[-1]) > 30
