"""A digest of a function or a model with all that it refers to, which is the same in every process.

A pickle would not do: it holds only a function's name, and its bytes change with the order of a set.
"""

import copyreg
import dis
import hashlib
import io
import os
import sys
import sysconfig
import threading
import weakref
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

_PLAIN = (str, bytes, int, float, bool, complex, type(None), type(...))
# These say where and when a function works, and not what it gives.
_IRRELEVANT = (io.IOBase, weakref.ref, threading.Thread, type(threading.Lock()), type(threading.RLock()))
_OF_EVERY_CLASS = ("__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "_abc_impl")
_RUN = os.urandom(8).hex()


def fingerprint(thing: Any) -> str:
    """An installed library's functions and classes count by name, and a user's own by their code."""
    digest, left = hashlib.sha256(), [thing]
    seen: dict[int, tuple[int, Any]] = {}
    while left:
        thing = left.pop()
        if type(thing) in _PLAIN:
            digest.update(b"%a," % (hex(thing) if type(thing) is int else thing,))
        elif type(thing) is not tuple and id(thing) in seen:  # Equal tuples may or may not be one object.
            digest.update(b"@%d," % seen[id(thing)][0])
        else:
            if type(thing) is not tuple:
                seen[id(thing)] = len(seen), thing  # It is kept, or another would get its id.
            parts = list(_parts(thing))
            digest.update(f"{type(thing).__name__}*{len(parts)},".encode())
            left += parts
    return digest.hexdigest()[:16]


def _parts(thing: Any) -> Iterable[Any]:
    kind, torch = type(thing), sys.modules.get("torch")
    if kind in (tuple, list):
        return thing
    if kind in (dict, MappingProxyType):
        return thing.items()
    if kind in (set, frozenset):
        return sorted(map(fingerprint, thing))
    if isinstance(thing, _IRRELEVANT) or (torch and kind is torch.device):
        return ()
    if torch and isinstance(thing, torch.Tensor):
        tensor = getattr(thing, "full_tensor", thing.detach)().detach()  # A sharded one is gathered.
        tensor = (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).reshape(-1).contiguous()
        data = b"" if tensor.is_meta else tensor.view(torch.uint8).cpu().numpy()
        return str(thing.dtype), tuple(thing.shape), hashlib.sha256(data).digest()
    if kind in (np.ndarray, np.memmap) and not thing.dtype.hasobject:
        return str(thing.dtype), thing.shape, hashlib.sha256(thing.ravel().view(np.uint8)).digest()
    if kind is memoryview:
        return [thing.tobytes()]
    if kind is CodeType:
        return thing.co_code, thing.co_consts, thing.co_names, thing.co_varnames
    if kind is CellType:
        return [thing.cell_contents] if thing != CellType() else []
    if kind is MethodType:
        return thing.__func__, thing.__self__
    if kind is FunctionType:
        return _of_function(thing)
    if isinstance(thing, property | staticmethod | classmethod | cached_property):
        return [getattr(thing, name, None) for name in ("fget", "__func__", "func")]
    if isinstance(thing, ModuleType):
        return [thing.__name__]
    if isinstance(thing, type):
        if _is_library(thing.__module__):
            return thing.__module__, thing.__qualname__
        own = (one for one in vars(thing).items() if one[0] not in (*_OF_EVERY_CLASS, "__slotnames__"))
        return thing.__name__, thing.__bases__, *own
    return _of_object(thing)


def _of_function(function: FunctionType) -> Iterator[Any]:
    # A library's decorator keeps the user's function in its closure.
    yield from function.__closure__ or ()
    if _is_library(module := function.__globals__.get("__name__")):
        yield module, function.__code__.co_qualname
        return
    yield function.__code__, function.__defaults__, function.__kwdefaults__, vars(function)
    names = list(dict.fromkeys(_names(function.__code__)))
    scope = function.__globals__
    values = {name: scope[name] for name, is_global in names if is_global and name in scope}
    yield values
    reached = [*values.values(), *(one for cell in function.__closure__ or () for one in _parts(cell))]
    modules: list[ModuleType] = []
    for one in reached:  # It grows by what is used of a user's module, as in `settings.THRESHOLD`.
        if isinstance(one, ModuleType) and not _is_library(one.__name__) and one not in modules:
            modules.append(one)
            yield (values := {name: vars(one)[name] for name, _ in names if name in vars(one)})
            reached += values.values()


def _names(code: CodeType) -> Iterator[tuple[str, bool]]:
    """Each name in the code, and whether it is a global's rather than an attribute's."""
    for step in dis.get_instructions(code):
        if step.opcode in dis.hasname:
            yield step.argval, step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _of_object(thing: Any) -> Iterable[Any]:
    """What pickling would keep. An object that keeps its state to itself is the same only as itself."""
    try:
        reduce = copyreg.dispatch_table.get(type(thing))
        parts = reduce(thing) if reduce else thing.__reduce_ex__(4)
    except Exception:  # noqa: BLE001  A class may refuse in any way.
        return type(thing), getattr(thing, "__dict__", None) or (_RUN, id(thing))
    if isinstance(parts, str):  # It goes by its name, as a function under `functools.cache` does.
        return parts, getattr(thing, "__wrapped__", None)
    return type(thing), *parts[:3], *(list(items or ()) for items in parts[3:5])


@cache
def _is_library(module: str | None) -> bool:
    top = (module or "__main__").partition(".")[0]
    if top == "__main__":
        return False
    found = sys.modules.get(top)
    place = getattr(found, "__file__", None) or next(iter(getattr(found, "__path__", ())), "")
    installed = sysconfig.get_path("purelib") in place or "site-packages" in place or "dist-packages" in place
    return installed or top in (*sys.stdlib_module_names, "prep")
