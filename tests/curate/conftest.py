import csv
import shutil

import numpy as np
import pytest
from PIL import Image

from prep import build_dataset
from tests.curate.planted import HEADER, ROWS, TINY
from tests.released.conftest import copy, home, recorded, released  # noqa: F401


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """`N.png` for N up to 19, all unlike each other, and `N-small.png`, a smaller copy of each."""
    folder, random = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for n in range(20):
        picture = Image.fromarray(random.integers(256, size=(16, 16, 3), dtype=np.uint8))
        for name, side in ((f"{n}.png", 128), (f"{n}-small.png", 96)):
            picture.resize((side, side), Image.Resampling.BICUBIC).save(folder / name)
    with (folder / "m.csv").open("w", newline="") as file:
        csv.writer(file).writerows([HEADER, *ROWS])
    return folder


@pytest.fixture(scope="session")
def built(pictures):
    build_dataset(pictures / "m.csv", pictures / "built", **TINY)
    return pictures / "built"


@pytest.fixture
def data(built, tmp_path):
    """A dataset of `ROWS` for one test to change."""
    return shutil.copytree(built, tmp_path / "data")
