"""How the loops that BLAS cannot express are compiled, and two instructions that Numba lacks."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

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


def elementwise(function: F) -> F:
    """Leave a formula as it is for NumPy's arrays, and let kernels apply it to scalars."""
    return cast(F, register_jitable(error_model="numpy", forceinline=True)(function))


@intrinsic  # type: ignore[untyped-decorator]
def fused_multiply_add(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """a × b + c, rounded once."""
    return a(a, b, c), lambda context, builder, signature, arguments: builder.fma(*arguments)


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(typing_context: Any, address: Any) -> Any:
    """Start loading a cache line. It is only a hint, so any address will do."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, (read, keep, data) = builder.inttoptr(arguments[0], cgutils.voidptr_t), map(cgutils.int32_t, (0, 3, 1))
        kind = cgutils.ir.FunctionType(cgutils.ir.VoidType(), [pointer.type, *[cgutils.int32_t] * 3])
        builder.call(
            builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind), [pointer, read, keep, data]
        )

    return numba.void(address), emit
