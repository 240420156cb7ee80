from tests.curate.conftest import built, data, pictures  # noqa: F401
