import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.built import numbers, samples
from tests.media import write_video

ROOT = Path(__file__).parent.parent
NO_NETWORK = (
    "import sys; sys.addaudithook("
    "lambda event, _: event in ('socket.connect', 'socket.getaddrinfo') and 1 / 0)"
)


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_builds_with_no_program_on_the_path_and_no_network(tmp_path, route):
    def run(*command, **options):
        subprocess.run(command, check=True, **{"cwd": tmp_path} | options)

    (project := tmp_path / "project").mkdir()
    for name in ("prep", "configs", "tokenizers", "pyproject.toml", "README.md", ".gitignore"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, project / name)
    pip, only_ours = (sys.executable, "-m", "pip", "--quiet"), ("--no-deps", "--no-build-isolation")
    if route == "wheel":
        run(*pip, "wheel", *only_ours, project)
        [package] = tmp_path.glob("*.whl")
    else:
        for step in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"],
        ):
            run("git", *step, cwd=project)
        package = f"git+{project.as_uri()}"
    venv.create(tmp_path / "env")
    [site] = tmp_path.glob("env/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(tmp_path / "env/bin/python", *pip[1:], "install", "--ignore-installed", *only_ours, package)
    shutil.rmtree(project)
    (site / "offline.pth").write_text(NO_NETWORK)

    (tmp_path / "in").mkdir()
    write_video(tmp_path / "in/a.mp4")
    (tmp_path / "in/a.txt").write_text("a caption")
    run(tmp_path / "env/bin/prep", "build", "in", "out", env={"PATH": ""})
    assert [numbers(sample) for sample in samples(tmp_path / "out")] == [list(range(3, 48, 6))]
