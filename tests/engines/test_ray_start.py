"""The settings that a cluster of our own is started with. No cluster is started here."""

import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
from ray._private import services
from ray._private.node import Node

from prep import PrepError
from prep.engines.ray import RayEngine


def test_a_local_cluster_gets_no_process_for_the_usage_module(monkeypatch):
    settings, original = {}, Node.start_api_server

    def init(**given):
        settings.update(given)
        Node.start_api_server(SimpleNamespace(), include_dashboard=False, raise_on_failure=False)

    monkeypatch.setattr(services, "start_api_server", lambda *_, **__: pytest.fail("it would have started"))
    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    RayEngine(None, 1)._connect()
    assert (settings["address"], settings["resources"]) == ("local", {"TPU": 0})
    assert Node.start_api_server is original


def test_ray_runs_that_module_in_its_api_server_alone():
    """If a new Ray fails this, read where it starts the module before running any other Ray test."""
    root = Path(ray.__file__).parent
    files = [file for top in ("_private", "_common", "dashboard") for file in (root / top).rglob("*.py")]
    callers = [
        f.name for f in files if re.search(rb"(?<!def )get_cluster_config_to_report\(", f.read_bytes())
    ]
    assert callers == ["usage_stats_head.py"]
    assert "UsageStatsHead" in inspect.getsource(services.start_api_server)
    node = inspect.getsource(Node)
    assert node.count("services.start_api_server(") == 1
    assert "services.start_api_server(" in inspect.getsource(Node.start_api_server)


def test_a_ray_that_cannot_be_held_back_is_not_started(monkeypatch):
    monkeypatch.delattr(Node, "start_api_server")
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("it would have started"))
    with pytest.raises(PrepError, match="--address"):
        RayEngine(None, 1)._connect()
