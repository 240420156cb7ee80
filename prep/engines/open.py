"""Choosing an engine. Ray is imported only when it is chosen."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from prep.engines.engine import Engine, usable_cores
from prep.errors import UsageError

if TYPE_CHECKING:
    from prep.engines.ray import RayEngine


def open_engine(name: str, address: str | None, local: Engine, cores: int | None = None) -> Engine:
    return local if name == "local" else open_ray(address, cores)


def open_ray(address: str | None, cores: int | None = None) -> "RayEngine":
    """Without an address, Ray starts a cluster of `cores` on this machine."""
    if find_spec("ray") is None:
        raise UsageError("the Ray engine needs Ray: pip install 'clip-prep[ray]'")
    from prep.engines.ray import RayEngine

    return RayEngine(address, cores or usable_cores())
