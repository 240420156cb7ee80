from tests.released.conftest import copy, home, recorded, released  # noqa: F401
