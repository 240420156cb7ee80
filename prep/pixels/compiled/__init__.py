"""numba kernels that give Pillow's very bytes in less time. A build loads them once it has enough to do."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from importlib import import_module
from typing import Any

# Loading numba takes about as long as Pillow takes to resize this many pixels, or to decode as many bytes.
_BREAK_EVEN = 25_000_000
_work_seen = 0
_loaded = False


def kernels_take(work: int) -> bool:
    """Count some pixels to resize or bytes to decode, and say whether the kernels are there to do it."""
    global _work_seen
    _work_seen += work
    return _loaded


def load_when_due(beat: Callable[[], None]) -> None:
    """The first load on a machine compiles for seconds. `beat` keeps that off the next file's time limit."""
    global _loaded
    if _loaded or _work_seen <= _BREAK_EVEN:
        return
    with ThreadPoolExecutor(1) as thread:
        for name in ("resize", "jpeg_eighth"):
            loading = thread.submit(import_module, f"{__name__}.{name}")
            while wait([loading], 0.05).not_done:
                beat()
            loading.result()
    _loaded = True


def kernel(*parameters: Any, **options: bool) -> Callable[[Callable[..., Any]], Any]:
    """Compile a function for these numba types, or load it from numba's cache."""
    import numba

    def compile_(function: Callable[..., Any]) -> Any:
        compiled = numba.njit(function, nogil=True, error_model="numpy", **options)
        # With a read-only install and no home folder there is nowhere to cache, and each process compiles.
        with suppress(RuntimeError):
            compiled.enable_caching()
        compiled.compile(parameters)
        compiled.disable_compile()
        return compiled

    return compile_
