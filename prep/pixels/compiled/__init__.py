"""numba kernels that give Pillow's very bytes in less time. A process loads them once it has enough to do."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

# Loading numba takes about as long as Pillow takes to resize this many pixels, or to decode as many bytes.
_BREAK_EVEN = 25_000_000
_work_seen = 0


def worth_loading(work: int) -> bool:
    """Count some pixels to resize or bytes to decode. A short job is done sooner without the kernels."""
    global _work_seen
    _work_seen += work
    return _work_seen > _BREAK_EVEN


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
