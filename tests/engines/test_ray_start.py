"""The settings that a cluster of our own is started with. No cluster is started here."""

import inspect
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import ray
from ray._private import auto_init_hook, ray_constants, services
from ray._private.node import Node

from prep import PrepError
from prep.engines import ray as engine_module
from prep.engines.open import open_ray

MANY_NODES = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


@pytest.fixture
def fake(monkeypatch):
    """Ray as a program has imported it before us, with `init` and `shutdown` replaced."""
    state = SimpleNamespace(starts=[], up=False)

    def init(**given):
        state.up, state.api_server = True, False
        Node.start_api_server(mock.MagicMock(), include_dashboard=False, raise_on_failure=False)
        seen = {"ip": services.get_node_ip_address(), "children": os.environ.get(MANY_NODES)}
        state.starts.append(given | seen | {"api_server": state.api_server, "by": threading.current_thread()})

    def start_api_server(*_, **__):
        state.api_server = True
        return None, None

    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray, "is_initialized", lambda: state.up)
    monkeypatch.setattr(ray, "shutdown", lambda: setattr(state, "up", False))
    monkeypatch.setattr(ray, "cluster_resources", dict)
    monkeypatch.setattr(services, "start_api_server", start_api_server)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda *_: "the machine's own")
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(auto_init_hook, "enable_auto_connect", True)
    monkeypatch.setattr(engine_module, "_connection", engine_module._Connection())
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.delenv(MANY_NODES, raising=False)
    return state


def connected(address=None):
    engine = open_ray(address, 1)
    engine.has_gpu()
    return engine


@pytest.mark.parametrize(
    ("address", "variable"), [(None, ""), ("local", ""), (None, "local"), ("auto", "local")]
)
def test_a_cluster_of_our_own_keeps_to_this_machine(fake, monkeypatch, address, variable):
    monkeypatch.setenv("RAY_ADDRESS", variable)
    original = Node.start_api_server
    connected(address)
    (start,) = fake.starts
    assert (start["address"], start["resources"], start["api_server"]) == ("local", {"TPU": 0}, False)
    assert (start["ip"], start["children"]) == ("127.0.0.1", "0")
    assert (Node.start_api_server, ray_constants.ENABLE_RAY_CLUSTER) == (original, True)
    assert MANY_NODES not in os.environ


@pytest.mark.parametrize("call", ["put", "get", "wait", "cancel", "remote"])
def test_a_call_after_the_shutdown_starts_no_cluster(fake, call):
    function = ray.remote(lambda _: None).remote if call == "remote" else getattr(ray, call)
    connected().close()
    with pytest.raises(ray.exceptions.RaySystemError, match="not been started"):
        function([])
    assert len(fake.starts) == 1


def test_builds_in_threads_share_a_cluster_until_the_last_ends(fake):
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(connected, [None, None])
    (start,) = fake.starts
    assert start["by"].is_alive()
    first.close()
    assert fake.up
    second.close()
    assert not fake.up


def test_the_programs_own_connection_is_left_open(fake):
    fake.up = True
    connected().close()
    assert (fake.up, fake.starts) == (True, [])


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


def test_a_ray_that_cannot_be_held_back_is_not_started(fake, monkeypatch):
    monkeypatch.delattr(Node, "start_api_server")
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("it would have started"))
    with pytest.raises(PrepError, match="--address"):
        connected()
