from types import SimpleNamespace

import pytest

from prep.media.remote import transfer


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The pauses between attempts, which are noted and not waited for."""
    asked = []
    monkeypatch.setattr(transfer, "time", SimpleNamespace(sleep=asked.append))
    return asked
