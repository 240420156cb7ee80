"""Training a YouTokenToMe model, in a child process because that library aborts on trouble."""

import json
import re
import subprocess
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from prep.errors import PrepError, UsageError
from prep.recipe import Recipe
from prep.text.settings import CONFIG_FILE
from prep.text.yttm import MODEL_FILE, YttmVocabulary, split_words

INSTALL = "pip install cython setuptools wheel && pip install --no-build-isolation youtokentome"

_CHILD = """
import sys, youtokentome
text, model, size, coverage = sys.argv[1:]
youtokentome.BPE.train(text, model, int(size), float(coverage))
"""


def train_tokenizer(captions: Iterable[str], folder: Path, *, vocab_size: int, coverage: float = 1.0) -> int:
    """Write a pretrained folder, and return its number of tokens: fewer than asked if the text is small."""
    if find_spec("youtokentome") is None:
        raise UsageError(f"training needs youtokentome and a C++ compiler: {INSTALL}")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} already holds something; give a new or empty folder")
    if not 0 < coverage <= 1:
        raise UsageError(f"coverage is {coverage:g}; it must be above 0 and at most 1")
    with TemporaryDirectory() as scratch:
        text, model = Path(scratch, "captions.txt"), Path(scratch, MODEL_FILE)
        with text.open("wb") as file:
            lines = (b" ".join(split_words([caption.lower()])[:-1]) for caption in captions)
            file.writelines(line + b"\n" for line in lines if line)
        if text.stat().st_size == 0:
            raise UsageError("there are no captions to train on")
        _run_trainer(text, model, vocab_size, coverage)
        trained = model.read_bytes()

    size = YttmVocabulary(trained).size
    defaults = Recipe()
    config = {"image_resolution": defaults.size, "context_length": defaults.context_length, "recipe": {}}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MODEL_FILE).write_bytes(trained)
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
    return size


def _run_trainer(text: Path, model: Path, vocab_size: int, coverage: float) -> None:
    command = [sys.executable, "-P", "-c", _CHILD, str(text), str(model), str(vocab_size), str(coverage)]
    child = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if child.returncode == 0:
        return
    if needed := re.search(r"Set vocab_size>=(\d+)", child.stderr):
        raise UsageError(
            f"a vocabulary of {vocab_size} is too small: the captions' characters alone need {needed[1]}"
        )
    ending = f"was killed by signal {-child.returncode}" if child.returncode < 0 else "failed"
    last_words = child.stderr.strip().rpartition("\n")[2]
    raise PrepError(f"youtokentome {ending} while training; its last output was: {last_words}")
