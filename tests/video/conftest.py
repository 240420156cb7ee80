import pytest

from prep.video.decode.in_order import InOrder


@pytest.fixture
def fallbacks(monkeypatch):
    """One item for each time that the packet index was given up. The frames alone do not show that."""
    calls, count = [], InOrder.count
    monkeypatch.setattr(InOrder, "count", lambda *arguments: calls.append(1) or count(*arguments))
    return calls
