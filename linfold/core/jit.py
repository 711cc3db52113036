"""How the loops that BLAS cannot express are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "cache": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def strict_kernel(function: F) -> F:
    """Compile with IEEE arithmetic exactly as written."""
    return cast(F, numba.njit(**_OPTIONS)(function))


def kernel(function: F) -> F:
    """Compile with fused multiply-adds and reordered sums, which vectorise. NaN and infinity survive."""
    return cast(F, numba.njit(**_OPTIONS, fastmath={"contract", "reassoc", "nsz"})(function))


def inlined(function: F) -> F:
    """Compile a scalar helper into its callers' loops, keeping the order of its operations."""
    return cast(F, numba.njit(**_OPTIONS, fastmath={"contract"}, forceinline=True)(function))
