"""Compiling with numba, whose import alone takes half a second."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any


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


def picked(builder: Any, one: Any, other: Any, lanes: Sequence[int]) -> Any:
    """Emit a vector of these lanes of two vectors, which are numbered through both."""
    from llvmlite import ir

    return builder.shuffle_vector(one, other, ir.VectorType(ir.IntType(32), len(lanes))(list(lanes)))
