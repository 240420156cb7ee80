import pytest

from tests.loader.clips import build_all
from tests.loader.numbered import write_numbered


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """23 samples in 5 shards, for each storage."""
    return {s: write_numbered(tmp_path_factory.mktemp(s), 23, s) for s in ("jpeg", "uint8", "float16")}


@pytest.fixture
def out(stored):
    return stored["uint8"]


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    return build_all(tmp_path_factory.mktemp("built"))


@pytest.fixture
def clips(built):
    return built / "clips"


@pytest.fixture
def images(built):
    return built / "images"
